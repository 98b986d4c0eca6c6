"""The tiny `full` model with experts, and quantized."""

import ctypes
from unittest import mock

import llama_cpp

from engine.llama import library
from tests.support import tiny_models

EXPERTS = 4


def write_experts(path):
    shapes = tiny_models.layer_shapes("full", False)
    for name in ("ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"{name}_exps"] = (EXPERTS, *shapes.pop(name))
    shapes["ffn_gate_inp"] = (EXPERTS, tiny_models.WIDTH)
    counts = {"llama.expert_count": EXPERTS, "llama.expert_used_count": 2}
    with mock.patch.object(tiny_models, "layer_shapes", return_value=shapes):
        tiny_models.write("full", path, metadata=counts)
    return path


def write_q4_0(source, path):
    library.start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(params)) == 0
    return path
