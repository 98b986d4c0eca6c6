"""Looks into a GGUF file's list of tensors, which a loaded model does not give."""

import ctypes
from pathlib import Path

from llama_cpp._ggml import libggml as ggml


class _InitParams(ctypes.Structure):
    _fields_ = [("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p)]


ggml.gguf_init_from_file.restype = ctypes.c_void_p
ggml.gguf_find_tensor.restype = ctypes.c_int64


def has_tensor(first_shard: Path, shards: int, name: str) -> bool:
    """Reads only the headers."""
    for number in range(1, shards + 1):
        shard = first_shard.with_name(first_shard.name.replace("-00001-of-", f"-{number:05}-of-"))
        if header := ctypes.c_void_p(ggml.gguf_init_from_file(bytes(shard), _InitParams(True))):
            index = ggml.gguf_find_tensor(header, name.encode())
            ggml.gguf_free(header)
            if index >= 0:
                return True
    return False
