"""A loaded model's weights and metadata."""

import ctypes
from pathlib import Path

import llama_cpp as llama

from engine.llama import library
from engine.llama.params import model_params
from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import StartupError
from engine.protocol.settings import ModelSettings


class Model:
    def __init__(
        self, path: Path, settings: ModelSettings | None, *, gpu: int | None = None
    ) -> None:
        """Load `path` onto one `gpu`, or over all. Without settings, only its vocabulary."""
        library.start()
        handle = llama.llama_model_load_from_file(bytes(path), model_params(settings, gpu))
        if not handle:
            raise StartupError(f"cannot load {path}: {library.take_error()}")
        self.handle = handle
        self.vocabulary = Vocabulary(handle)
        self.trained_context: int = llama.llama_model_n_ctx_train(handle)
        self.weight_bytes: int = llama.llama_model_size(handle)
        self.parameters: int = llama.llama_model_n_params(handle)
        self.layers: int = llama.llama_model_n_layer(handle)
        self.width: int = llama.llama_model_n_embd_out(handle)
        self.window: int = llama.llama_model_n_swa(handle)
        """The length of the sliding window, or 0."""
        is_hybrid = llama.llama_model_is_hybrid(handle)
        self.is_recurrent: bool = is_hybrid or llama.llama_model_is_recurrent(handle)
        """Whether any layer folds the past into a state, which cannot be rewound."""
        self.pooling = int(self.architecture_value("pooling_type") or llama.LLAMA_POOLING_TYPE_NONE)
        self.is_embedding = 0 < self.pooling < llama.LLAMA_POOLING_TYPE_RANK
        key = "tokenizer.chat_template"  # one that is meant for tools does plain chat too
        self.chat_template = self.metadata(f"{key}.tool_use") or self.metadata(key)

    def close(self) -> None:
        llama.llama_model_free(self.handle)

    def metadata(self, key: str) -> str | None:
        size = llama.llama_model_meta_val_str(self.handle, key.encode(), b"", 0)
        if size < 0:
            return None
        value = ctypes.create_string_buffer(size + 1)
        llama.llama_model_meta_val_str(self.handle, key.encode(), value, len(value))
        return value.value.decode()

    def architecture_value(self, key: str) -> str | None:
        return self.metadata(f"{self.metadata('general.architecture')}.{key}")
