"""Process-wide parts of llama.cpp: its log, its build and its devices."""

import ctypes
import os
from collections import deque
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import llama_cpp as llama
from llama_cpp._ggml import libggml as ggml

from engine.llama.alignment import align_scratch_buffers
from engine.protocol.errors import StartupError
from engine.protocol.machine import Gpu

LOG_LEVEL_ERROR = 4
DEVICE_TYPE_GPU, DEVICE_TYPE_INTEGRATED_GPU = 1, 2
NUMA_STRATEGIES = {"distribute": 1, "isolate": 2, "numactl": 3}

_errors: deque[str] = deque(maxlen=8)


def _keep_errors(level: int, text: bytes, _: object) -> None:
    # Nothing is printed: llama.cpp's messages can quote a client's text.
    if level == LOG_LEVEL_ERROR:
        _errors.append(text.decode(errors="replace").strip())


_log_callback = llama.llama_log_callback(_keep_errors)


@cache
def start() -> str | None:
    """Returns the reason if the CPU kernels' buffers could not be aligned."""
    # Otherwise an abort attaches gdb, whose output buries the reason and delays the restart.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    llama.llama_log_set(_log_callback, ctypes.c_void_p())
    llama.llama_backend_init()
    return align_scratch_buffers()


def take_error() -> str:
    """The first error logged since the last call, which is the cause of the later ones."""
    error = _errors[0].splitlines()[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return error


def build() -> str:
    """The version and the compiled-in kernels: whatever decides the values in the KV cache."""
    details = (llama.llama_version(), llama.llama_print_system_info())
    return " ".join([llama.__version__, *(detail.decode() for detail in details)])


@cache
def use_numa(strategy: str) -> None:
    start()
    llama.llama_numa_init(NUMA_STRATEGIES[strategy])


def call(name: str, result: Any, *arguments: Any) -> Any:
    """A function of ggml's that has no binding. Python's integers are passed as whole words."""
    function = ggml[name]
    function.restype = result
    return function(*(ctypes.c_size_t(one) if type(one) is int else one for one in arguments))


class TensorType(NamedTuple):
    number: int
    block: int
    """How many values are quantized together."""


@cache
def tensor_type(name: str) -> TensorType:
    names = (call("ggml_type_name", ctypes.c_char_p, number) for number in count())
    number = next(number for number, known in enumerate(names) if known == name.encode())
    return TensorType(number, call("ggml_blck_size", ctypes.c_int64, number))


class _DeviceProperties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("free", ctypes.c_size_t),
        ("total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("id", ctypes.c_char_p),
        ("capabilities", ctypes.c_bool * 8),
    )


def _devices() -> list[int]:
    start()
    numbers = range(call("ggml_backend_dev_count", ctypes.c_size_t))
    return [call("ggml_backend_dev_get", ctypes.c_void_p, number) for number in numbers]


def device(name: str) -> int:
    return int(call("ggml_backend_dev_by_name", ctypes.c_void_p, name.encode()))


def buffer_type(name: str) -> int:
    handles = (call("ggml_backend_dev_buffer_type", ctypes.c_void_p, one) for one in _devices())
    known: dict[str, int] = {buffer_name(handle): handle for handle in handles if handle}
    if name not in known:
        raise StartupError(
            f"--override-tensor: there is no buffer type {name}. This machine has "
            f"{', '.join(known)}."
        )
    return known[name]


def buffer_name(buffer_type: int) -> str:
    return str(call("ggml_backend_buft_name", ctypes.c_char_p, buffer_type).decode())


def is_gpu(device: int) -> bool:
    kind = call("ggml_backend_dev_type", ctypes.c_int, device)
    return kind in (DEVICE_TYPE_GPU, DEVICE_TYPE_INTEGRATED_GPU)


def gpus() -> list[Gpu]:
    return [describe(device) for device in _devices() if is_gpu(device)]


def describe(device: int) -> Gpu:
    found = _DeviceProperties()
    call("ggml_backend_dev_get_props", None, device, ctypes.byref(found))
    backend = call("ggml_backend_dev_backend_reg", ctypes.c_void_p, device)
    return Gpu(
        name=found.name.decode(),
        description=found.description.decode(),
        backend=call("ggml_backend_reg_name", ctypes.c_char_p, backend).decode(),
        free_bytes=found.free,
        total_bytes=found.total,
        is_integrated=found.type == DEVICE_TYPE_INTEGRATED_GPU,
        bus_id=found.id.decode() if found.id else None,
    )
