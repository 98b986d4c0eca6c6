"""How much of this machine the process may use, inside a container too."""

import math
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores: llama.cpp gains nothing from a core's second thread."""
    cores = psutil.cpu_count(logical=False) or 1
    with suppress(AttributeError):  # macOS has no affinity
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = (CGROUP / "cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        available = min(available, int((CGROUP / "memory.max").read_text()))
    return available
