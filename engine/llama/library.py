"""Process-wide parts of llama.cpp: its log, its build and its devices."""

import ctypes
import os
from collections import deque
from dataclasses import dataclass
from functools import cache

import llama_cpp as llama
from llama_cpp._ggml import libggml as ggml

from engine.llama.alignment import align_scratch_buffers

LOG_LEVEL_ERROR = 4
DEVICE_TYPE_GPU = 1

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


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    free_bytes: int
    total_bytes: int


def gpus() -> list[Gpu]:
    start()
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    ggml.ggml_backend_dev_description.restype = ctypes.c_char_p
    found: list[Gpu] = []
    for number in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(number)))
        if ggml.ggml_backend_dev_type(device) == DEVICE_TYPE_GPU:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            ggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            name = ggml.ggml_backend_dev_description(device).decode()
            found.append(Gpu(len(found), name, free.value, total.value))
    return found
