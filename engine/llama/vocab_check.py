"""Tokenize with the vocabulary of a GGUF file, without loading any weights."""

import os
from pathlib import Path

import llama_cpp

# llama.cpp keeps this pointer, so the object must outlive the call that passes it.
_DISCARD_LOG = llama_cpp.llama_log_callback(lambda level, text, user_data: None)


def tokenize_all(gguf_file: Path, texts: list[str]) -> list[list[int]] | None:
    """Each text's tokens, special ones parsed and none added. None if the file is rejected."""
    llama_cpp.llama_log_set(_DISCARD_LOG, None)
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(os.fsencode(gguf_file), params)
    if not model:
        return None
    try:
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        return [_tokenize(vocab, text.encode()) for text in texts]
    finally:
        llama_cpp.llama_model_free(model)


def _tokenize(vocab: llama_cpp.llama_vocab_p, text: bytes) -> list[int]:
    # Given no room, it answers with minus the number of tokens.
    count = -llama_cpp.llama_tokenize(vocab, text, len(text), None, 0, False, True)
    tokens = (llama_cpp.llama_token * count)()
    llama_cpp.llama_tokenize(vocab, text, len(text), tokens, count, False, True)
    return list(tokens)
