"""How much of this machine the process may use, inside a container too."""

import math
from contextlib import suppress
from pathlib import Path, PurePath

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores: llama.cpp gains nothing from a core's second thread."""
    cores = psutil.cpu_count(logical=False) or 1
    with suppress(AttributeError):  # macOS has no affinity
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    for quota, period in _limits("cpu.max"):
        cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory() -> int:
    return min([psutil.virtual_memory().available, *(most for (most,) in _limits("memory.max"))])


def size_in_words(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _limits(name: str) -> list[tuple[int, ...]]:
    """The numbers in that file of our control group and of each group above it."""
    limits = []
    with suppress(OSError):
        own = PurePath(Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2].lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such limit, or "max"
                limits.append(tuple(map(int, (CGROUP / group / name).read_text().split())))
    return limits
