"""How much of this machine the process may use, inside a container too."""

import math
import os
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

import psutil

CGROUP = Path("/sys/fs/cgroup")
DEVICES = Path("/sys/devices")


@dataclass(frozen=True)
class Gpu:
    name: str
    """As --device spells it, such as CUDA0."""
    description: str
    backend: str
    free_bytes: int
    total_bytes: int
    is_integrated: bool = False
    bus_id: str | None = None
    """The same for one card that two backends see."""


@dataclass(frozen=True)
class Machine:
    cores: int
    ram_bytes: int
    gpus: Sequence[Gpu] = ()


@dataclass(frozen=True)
class Weights:
    """The bytes of one worker's weights, by where llama.cpp puts them."""

    in_file: int
    layers: int
    plain: int
    """In RAM as they are in the file, which workers share if they map it."""
    repacked: int
    on_gpus: Mapping[str, int]


def with_gpus(gpus: Sequence[Gpu]) -> Machine:
    return Machine(usable_cores(), psutil.virtual_memory().total, gpus)


def usable_cores() -> int:
    """Threads work in lockstep, so neither a core's second thread nor a slow core gains a thing."""
    if sys.platform == "darwin":
        asked = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]  # unknown on Intel Macs
        fastest = subprocess.run(asked, capture_output=True, text=True).stdout.strip()
        return int(fastest or psutil.cpu_count(logical=False) or 1)
    cores = performance_cores(DEVICES, os.sched_getaffinity(0))
    return min([cores, *(math.ceil(quota / period) for quota, period in _limits("cpu.max"))])


def performance_cores(devices: Path, cpus: Collection[int]) -> int:
    """How many physical cores these logical CPUs have, without the efficiency cores if possible."""

    def read(path: str) -> str:
        with suppress(OSError):
            return (devices / path).read_text().strip()
        return ""

    # Intel lists its efficiency cores. ARM rates every core, and the little ones at under half.
    spans = (span.split("-") for span in read("cpu_atom/cpus").split(",") if span)
    atoms = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    capacity = {cpu: int(read(f"system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in cpus}
    most = max(capacity.values())
    fast = [cpu for cpu in cpus if cpu not in atoms and 2 * capacity[cpu] >= most] or cpus
    return len({read(f"system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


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
