"""A BERT that makes sentence embeddings, or that scores a pair of texts."""

import re
from typing import Literal

import gguf
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, RootModel

from engine.models.convert.refusal import UnconvertibleError, read_json
from engine.models.convert.weights import Tensor
from engine.models.hub import Repo

# An embedder is saved with the pooler of its pretraining, which it does not use.
SPARE_TENSORS = re.compile(r"(bert\.)?embeddings\.position_ids|pooler\.dense\.(weight|bias)")
POOLINGS = {
    "mean": gguf.PoolingType.MEAN,
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "cls_token": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


class BertConfig(BaseModel):
    # A field with one allowed value names a feature that the conversion would lose.
    architectures: tuple[Literal["BertModel", "BertForSequenceClassification"]]
    auto_map: None = None
    quantization_config: None = None
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    id2label: dict[str, str] = {"0": "LABEL_0", "1": "LABEL_1"}

    @property
    def reranks(self) -> bool:
        return self.architectures != ("BertModel",)

    @property
    def added_layers(self) -> int:
        """The one that `segments` makes, if queries and documents have a token type each."""
        return int(self.reranks and self.type_vocab_size > 1)

    def write(self, out: gguf.GGUFWriter) -> None:
        out.add_context_length(self.max_position_embeddings)
        out.add_embedding_length(self.hidden_size)
        out.add_feed_forward_length(self.intermediate_size)
        out.add_block_count(self.added_layers + self.num_hidden_layers)
        out.add_head_count(self.num_attention_heads)
        out.add_layer_norm_eps(self.layer_norm_eps)
        out.add_causal_attention(False)
        out.add_token_type_count(self.type_vocab_size)

    def tensors(self) -> list[Tensor]:
        """The first three are the tables of words, positions and token types."""
        width, inner = self.hidden_size, self.intermediate_size
        root = "bert." if self.reranks else ""
        tables = [
            ("word", "token_embd", self.vocab_size),
            ("position", "position_embd", self.max_position_embeddings),
            ("token_type", "token_types", self.type_vocab_size),
        ]
        in_each_layer = [
            ("attention.self.query", "attn_q", (width, width)),
            ("attention.self.key", "attn_k", (width, width)),
            ("attention.self.value", "attn_v", (width, width)),
            ("attention.output.dense", "attn_output", (width, width)),
            ("attention.output.LayerNorm", "attn_output_norm", (width,)),
            ("intermediate.dense", "ffn_up", (inner, width)),
            ("output.dense", "ffn_down", (width, inner)),
            ("output.LayerNorm", "layer_output_norm", (width,)),
        ]
        tensors = [
            Tensor(
                f"{root}embeddings.{source}_embeddings.weight",
                f"{target}.weight",
                (rows, width),
                is_exact=source != "word",
            )
            for source, target, rows in tables
        ]
        norm = "blk.0.layer_output_norm" if self.added_layers else "token_embd_norm"
        tensors += _with_bias(f"{root}embeddings.LayerNorm", norm, (width,))
        for layer in range(self.num_hidden_layers):
            for source, target, shape in in_each_layer:
                source = f"{root}encoder.layer.{layer}.{source}"
                tensors += _with_bias(source, f"blk.{self.added_layers + layer}.{target}", shape)
        if self.reranks:
            tensors += _with_bias("bert.pooler.dense", "cls", (width, width), is_exact=True)
            tensors += _with_bias("classifier", "cls.output", (1, width), is_exact=True)
        return tensors


class Module(BaseModel):
    """A step of a Sentence Transformers model."""

    type: str
    path: str = ""


class PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | None = None
    include_prompt: Literal[True] = True

    @property
    def modes(self) -> list[str]:
        """Older versions have a switch for each mode."""
        switches = (key.partition("pooling_mode_") for key, on in self if on is True)
        return [self.pooling_mode] if self.pooling_mode else [m for _, _, m in switches if m]


def read(repo: Repo) -> BertConfig:
    config = read_json(repo, "config.json", BertConfig)
    if config.hidden_size % config.num_attention_heads:
        raise UnconvertibleError("its attention heads do not divide evenly")
    if config.reranks and len(config.id2label) != 1:
        raise UnconvertibleError(f"it has {len(config.id2label)} labels, and a reranker has one")
    return config


def pooling(repo: Repo, config: BertConfig) -> gguf.PoolingType:
    if config.reranks:
        return gguf.PoolingType.RANK
    has_modules = repo.has("modules.json")
    modules = read_json(repo, "modules.json", RootModel[list[Module]]).root if has_modules else []
    modes = ["mean"]  # as Sentence Transformers assumes
    for module in modules:
        step = module.type.rpartition(".")[2]
        if step == "Pooling":
            modes = read_json(repo, f"{module.path}/config.json", PoolingConfig).modes
        elif step not in ("Transformer", "Normalize"):
            raise UnconvertibleError(f"its modules.json has a {step} step")
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise UnconvertibleError(f"it pools by {' and '.join(modes) or 'nothing'}")
    return POOLINGS[modes[0]]


def _with_bias(
    source: str, target: str, shape: tuple[int, ...], *, is_exact: bool = False
) -> list[Tensor]:
    return [
        Tensor(f"{source}.weight", f"{target}.weight", shape, is_exact=is_exact),
        Tensor(f"{source}.bias", f"{target}.bias", shape[:1]),
    ]
