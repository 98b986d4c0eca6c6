"""Aligns the scratch buffer of llama.cpp's CPU kernels, which makes prefill about a sixth faster.

The CPU backend gets that buffer from `new[]`, which aligns to 16 bytes. Three times in four, every
64-byte load and store of the attention tiles then straddles two cache lines. There is no setting
for it, so that one library's import of `new[]` is pointed at `valloc`. That takes the same
argument, returns whole pages, and is freed by the same `delete[]`.
"""

import ctypes
import sys

import numpy as np
import psutil
from llama_cpp._ggml import libggml

NEW_ARRAY = "_Znam"
WORD = ctypes.sizeof(ctypes.c_size_t)


def align_scratch_buffers() -> str | None:
    """Returns the reason if it could not. llama.cpp then works as it always does."""
    if sys.platform != "linux":
        return "it is done only on Linux"
    try:
        return _redirect_import()
    except Exception as error:  # a faster kernel is never worth a worker
        return f"{type(error).__name__}: {error}"


def _redirect_import() -> str | None:
    process = ctypes.CDLL(None)
    functions = (libggml[NEW_ARRAY], process.valloc, process.free)
    unaligned, aligned, free = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions)
    regions = {
        range(*(int(address, 16) for address in region.addr.split("-"))): region
        for region in psutil.Process().memory_maps(grouped=False)
    }

    def file_of(address: int) -> str:
        return next(region.path for span, region in regions.items() if address in span)

    # A preloaded allocator may have a `delete[]` that cannot free what `valloc` gave.
    is_standard = "libstdc++" in file_of(unaligned) or file_of(unaligned) == file_of(free)
    if not is_standard or file_of(aligned) != file_of(free):
        return "another allocator is in use"
    changed = 0
    for span, region in regions.items():
        if "libggml-cpu" in region.path and region.perms.startswith("rw"):
            memory = (ctypes.c_size_t * (len(span) // WORD)).from_address(span.start)
            words = np.ctypeslib.as_array(memory)
            imports = words == unaligned
            words[imports] = aligned
            changed += int(imports.sum())
    return None if changed else "this build of llama.cpp keeps its imports read-only"
