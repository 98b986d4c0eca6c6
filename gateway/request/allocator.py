"""Gives freed memory back to the system, which glibc does not do by itself."""

import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
OPTIONS = {M_TRIM_THRESHOLD: 16 * 2**20, M_MMAP_THRESHOLD: 4 * 2**20, M_ARENA_MAX: 1}

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def configure() -> None:
    """It would keep freed buffers of up to 32 MiB, in a heap for each thread."""
    if _glibc:
        for option, value in OPTIONS.items():
            _glibc.mallopt(option, value)


def release() -> None:
    gc.collect()
    if _glibc:
        _glibc.malloc_trim(0)
