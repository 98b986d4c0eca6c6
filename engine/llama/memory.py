"""What llama.cpp has allocated, or with `no_alloc` would allocate, in each type of buffer.

It says so only in C++, as a `std::map`, whose tree is read here in place. The library is pinned.
"""

import ctypes
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import llama_cpp as llama
from llama_cpp.llama_cpp import _lib as libllama

from engine.llama import library
from engine.llama.context import LlamaError
from engine.llama.model import Model
from engine.llama.params import context_params
from engine.protocol.machine import Weights
from engine.protocol.settings import ModelSettings

OF_MODEL = "_ZNK11llama_model16memory_breakdownEv"  # buffer type: bytes
OF_CONTEXT = "_Z26llama_get_memory_breakdownPK13llama_context"  # buffer type: weights, KV, scratch
# Offsets in words, in libc++ and in libstdc++: of a map's root, and of a node's children.
ROOT, CHILDREN = (1, (0, 1)) if sys.platform == "darwin" else (2, (2, 3))
KEY = 4


class _Map(ctypes.Structure):
    _fields_ = (("words", ctypes.c_size_t * 6),)


def _entries(symbol: str, handle: Any, values: int) -> Iterator[list[int]]:
    function = libllama[symbol]
    function.restype, function.argtypes = _Map, [ctypes.c_void_p]
    waiting = [function(handle).words[ROOT]]
    while waiting:
        if address := waiting.pop():
            node = (ctypes.c_size_t * (KEY + 1 + values)).from_address(address)
            waiting += (node[child] for child in CHILDREN)
            yield node[KEY:]


def weights(model: Model) -> Weights:
    plain, repacked, on_gpus = 0, 0, Counter[str]()
    for buffer_type, size in _entries(OF_MODEL, model.handle, 1):
        device = library.call("ggml_backend_buft_get_device", ctypes.c_void_p, buffer_type)
        name = library.call("ggml_backend_dev_name", ctypes.c_char_p, device) if device else b"CPU"
        if library.call("ggml_backend_buft_is_host", ctypes.c_bool, buffer_type):
            plain += size
        elif name == b"CPU":
            repacked += size
        else:
            on_gpus[name.decode()] += size
    return Weights(model.weight_bytes, model.layers, plain, repacked, on_gpus)


def cache_bytes(model: Model, settings: ModelSettings, *, cells: int, sequences: int) -> int:
    """The KV and the states of such a context."""
    params = context_params(settings, cells=cells, sequences=sequences, batch=sequences)
    params.pooling_type, params.embeddings = model.pooling, model.is_embedding
    if not (context := llama.llama_init_from_model(model.handle, params)):
        raise LlamaError(library.take_error())
    size = sum(cache for _, _, cache, _ in _entries(OF_CONTEXT, context, 3))
    llama.llama_free(context)
    return size
