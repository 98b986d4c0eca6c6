"""A loaded model's weights and metadata."""

import ctypes
from enum import IntEnum
from pathlib import Path

import llama_cpp as llama

from engine.llama import library
from engine.llama.params import model_params
from engine.llama.tensors import has_tensor
from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import StartupError
from engine.protocol.settings import ModelSettings

# These attend both ways, whether or not their files say so.
ENCODERS = {"gemma-embedding", "gemma-embedding2", "llama-embed", "t5encoder"}


class Pooling(IntEnum):
    """How a text's vectors become one. `RANK` puts them through a head that gives a score."""

    NONE = llama.LLAMA_POOLING_TYPE_NONE
    MEAN = llama.LLAMA_POOLING_TYPE_MEAN
    CLS = llama.LLAMA_POOLING_TYPE_CLS
    LAST = llama.LLAMA_POOLING_TYPE_LAST
    RANK = llama.LLAMA_POOLING_TYPE_RANK


class Model:
    def __init__(
        self, path: Path, settings: ModelSettings | None, *, gpu: int | None = None
    ) -> None:
        """Load `path` onto one `gpu`, or over all. Without settings, only its vocabulary."""
        library.start()
        handle = llama.llama_model_load_from_file(bytes(path), model_params(settings, gpu))
        if not handle:
            raise StartupError(f"cannot load {path}: {library.take_error()}")
        self.handle, self.path = handle, path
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
        key = "tokenizer.chat_template"  # one that is meant for tools does plain chat too
        self.chat_template = self.metadata(f"{key}.tool_use") or self.metadata(key)
        self.rerank_template = self.metadata(f"{key}.rerank")
        self.is_encoder = self._is_encoder()
        """Whether a token sees those after it, so that a text cannot be computed in parts."""
        pooling = self._pooling(settings) if settings else None
        self.is_embedding = pooling is not None
        """Whether it gives vectors or scores, and no text."""
        self.pooling = pooling or Pooling.NONE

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

    def has_tensor(self, name: str) -> bool:
        return has_tensor(self.path, int(self.metadata("split.count") or 0) or 1, name)

    def _is_encoder(self) -> bool:
        architecture = self.metadata("general.architecture") or ""
        is_known = architecture in ENCODERS or "bert" in architecture
        sees_ahead = is_known or self.architecture_value("attention.causal") == "false"
        return sees_ahead and not llama.llama_model_is_diffusion(self.handle)

    def _pooling(self, settings: ModelSettings) -> Pooling | None:
        """None for a chat model. The settings win over the file, and the file over a default."""
        stated = int(self.architecture_value("pooling_type") or Pooling.NONE)
        own = Pooling(stated) if Pooling.NONE < stated <= Pooling.RANK else None
        may_score = self.is_encoder or self.rerank_template
        if own is None and may_score and self._has_head():
            own = Pooling.RANK
        if not (own or self.is_encoder or settings.embeddings or settings.reranking):
            return None
        asked = "rank" if settings.reranking else settings.pooling
        usual = Pooling.MEAN if self.is_encoder else Pooling.LAST
        pooling = Pooling[asked.upper()] if asked else own or usual
        if pooling == Pooling.RANK and not self._has_head():
            self.close()
            raise StartupError(
                f"{self.path.name} cannot rerank: it has no classification head, so its scores "
                "would be noise. Use a reranker's GGUF that has the tensor cls.output.weight."
            )
        return pooling

    def _has_head(self) -> bool:
        # Elsewhere `cls` is only the layer before the head, which embedders may have too.
        is_jina = self.metadata("general.architecture") == "jina-bert-v2"
        return self.has_tensor("cls.weight" if is_jina else "cls.output.weight")
