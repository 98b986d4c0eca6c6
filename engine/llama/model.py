"""A loaded model's weights and metadata."""

import ctypes
from pathlib import Path

import llama_cpp as llama

from engine.llama import library
from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import StartupError
from engine.protocol.settings import ModelSettings


class Model:
    def __init__(
        self, path: Path, settings: ModelSettings | None, *, gpu: int | None = None
    ) -> None:
        """Load `path` onto one `gpu`, or over all. Without settings, only its vocabulary."""
        library.start()
        params = llama.llama_model_default_params()
        params.n_gpu_layers = settings.gpu_layers if settings else 0
        params.vocab_only = settings is None
        if gpu is not None:
            params.split_mode = llama.LLAMA_SPLIT_MODE_NONE
            params.main_gpu = gpu
        handle = llama.llama_model_load_from_file(bytes(path), params)
        if not handle:
            raise StartupError(f"cannot load {path}: {library.take_error()}")
        self.handle = handle
        self.vocabulary = Vocabulary(handle)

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

    @property
    def chat_template(self) -> str | None:
        """The template for tools where there is a separate one, since it does plain chat too."""
        key = "tokenizer.chat_template"
        return self.metadata(f"{key}.tool_use") or self.metadata(key)

    @property
    def trained_context(self) -> int:
        return int(llama.llama_model_n_ctx_train(self.handle))

    @property
    def weight_bytes(self) -> int:
        return int(llama.llama_model_size(self.handle))

    @property
    def parameters(self) -> int:
        return int(llama.llama_model_n_params(self.handle))

    @property
    def layers(self) -> int:
        return int(llama.llama_model_n_layer(self.handle))

    @property
    def width(self) -> int:
        return int(llama.llama_model_n_embd_out(self.handle))

    @property
    def window(self) -> int:
        """The length of the sliding window, or 0."""
        return int(llama.llama_model_n_swa(self.handle))

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer folds the past into a state, which cannot be rewound."""
        handle = self.handle
        return bool(llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle))

    @property
    def is_embedding(self) -> bool:
        pooling = int(self.architecture_value("pooling_type") or llama.LLAMA_POOLING_TYPE_NONE)
        return llama.LLAMA_POOLING_TYPE_NONE < pooling < llama.LLAMA_POOLING_TYPE_RANK
