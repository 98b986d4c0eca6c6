"""A model's settings, as llama.cpp's parameters."""

import llama_cpp as llama

from engine.protocol.settings import ModelSettings


def model_params(settings: ModelSettings | None, gpu: int | None) -> llama.llama_model_params:
    """For one `gpu`, or over all. Without settings, only the vocabulary is loaded."""
    params: llama.llama_model_params = llama.llama_model_default_params()
    params.n_gpu_layers = settings.gpu_layers if settings else 0
    params.vocab_only = settings is None
    if gpu is not None:
        params.split_mode = llama.LLAMA_SPLIT_MODE_NONE
        params.main_gpu = gpu
    return params


def context_params(
    settings: ModelSettings, *, cells: int, sequences: int, batch: int
) -> llama.llama_context_params:
    params: llama.llama_context_params = llama.llama_context_default_params()
    params.n_ctx = cells
    params.n_batch = params.n_ubatch = batch
    params.n_seq_max = sequences
    params.n_threads = params.n_threads_batch = settings.threads or 1
    params.kv_unified = True  # otherwise sequences cannot share cells
    params.swa_full = False
    return params
