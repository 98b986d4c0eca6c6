"""A model's settings, as llama.cpp's parameters."""

import ctypes
from functools import cache
from typing import Any

import llama_cpp as llama

from engine.llama import library
from engine.protocol.settings import MAX_GPUS, ModelSettings, WorkerSettings

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
DENSE_FFN = r"\.ffn_(up|down|gate)\."
MAX_LAYERS = 512  # llama.cpp's limit

# The values of llama.cpp's enumerations.
SPLIT_MODES = {"none": 0, "layer": 1, None: 1, "row": 2, "tensor": 3}
LOAD_MODES = {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4}
LAZY_MODES = {"off": 0, "auto": 1, "on": 2}
FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
ROPE_SCALINGS = {None: -1, "none": 0, "linear": 1, "yarn": 2}
SAME_NAME = (
    "rope_freq_base", "rope_freq_scale", "yarn_orig_ctx", "yarn_ext_factor", "yarn_attn_factor",
    "yarn_beta_slow", "yarn_beta_fast", "op_offload",
)  # fmt: skip


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def model_params(settings: ModelSettings | None, gpu: int | None) -> llama.llama_model_params:
    """For one `gpu` of its devices, or over all. Without settings, only the vocabulary."""
    params: llama.llama_model_params = llama.llama_model_default_params()
    if settings is None:
        params.n_gpu_layers, params.vocab_only = 0, True
        return params
    params.n_gpu_layers = settings.gpu_layers
    params.split_mode = SPLIT_MODES[settings.split_mode if gpu is None else "none"]
    params.main_gpu = (settings.main_gpu or 0) if gpu is None else gpu
    params.tensor_split = _proportions(settings.tensor_split)
    if settings.device:
        params.devices = _devices(settings.device)
    if rules := _override_rules(settings):
        params.tensor_buft_overrides = _overrides(rules)
    params.use_extra_bufts = settings.repack
    params.no_host = not settings.host_buffers
    params.lazy_mode = LAZY_MODES[settings.lazy_mode]
    params.no_alloc = isinstance(settings, WorkerSettings) and settings.no_alloc
    params.load_mode = LOAD_MODES["none" if params.no_alloc else _load_mode(settings)]
    return params


def context_params(
    settings: ModelSettings, *, cells: int, sequences: int, batch: int
) -> llama.llama_context_params:
    params: llama.llama_context_params = llama.llama_context_default_params()
    params.n_ctx = cells
    params.n_batch = params.n_ubatch = batch
    params.n_seq_max = sequences
    params.n_threads = settings.threads or 1
    params.n_threads_batch = settings.threads_batch or params.n_threads
    params.kv_unified = True  # otherwise sequences cannot share cells
    params.swa_full = False
    params.offload_kqv = settings.kv_offload
    params.flash_attn_type = FLASH_ATTENTION[settings.flash_attn]
    params.type_k = library.tensor_type(settings.cache_type_k).number
    params.type_v = library.tensor_type(settings.cache_type_v).number
    params.rope_scaling_type = ROPE_SCALINGS[settings.rope_scaling]
    for name in SAME_NAME:
        setattr(params, name, getattr(settings, name))
    return params


def _load_mode(settings: ModelSettings) -> str:
    if settings.mlock or "mlock" in settings.load_mode:
        return "mmap+mlock" if settings.maps_weights else "mlock"
    return settings.load_mode if settings.mmap or settings.load_mode == "dio" else "none"


def _override_rules(settings: ModelSettings) -> tuple[str, ...]:
    """The first that matches a tensor places it."""
    first_layers = [
        rf"blk\.{layer}{pattern}=CPU"
        for pattern, count in ((EXPERTS, settings.n_cpu_moe), (DENSE_FFN, settings.n_cpu_ffn))
        for layer in range(min(count, MAX_LAYERS))
    ]
    return (*settings.override_tensor, *[f"{EXPERTS}=CPU"] * settings.cpu_moe, *first_layers)


# A model keeps pointers to these three arrays, so they are cached for good. Two end with a null.


@cache
def _proportions(parts: tuple[float, ...]) -> "ctypes.Array[ctypes.c_float]":
    return (ctypes.c_float * MAX_GPUS)(*parts)


@cache
def _devices(names: tuple[str, ...]) -> Any:
    handles = [library.device(name) for name in names if name != "none"]
    return ctypes.cast((ctypes.c_void_p * (len(handles) + 1))(*handles), ctypes.c_void_p)


@cache
def _overrides(rules: tuple[str, ...]) -> Any:
    parts = (rule.rpartition("=") for rule in rules)
    overrides = [
        _Override(pattern.encode(), library.buffer_type(name.strip())) for pattern, _, name in parts
    ]
    return ctypes.cast((_Override * (len(overrides) + 1))(*overrides), ctypes.c_void_p)
