"""The `config.json` of a model that llama.cpp's `llama` architecture computes exactly."""

import re
from typing import Any, Literal

import gguf
import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from engine.models.convert.refusal import UnconvertibleError, read_json
from engine.models.convert.weights import Tensor
from engine.models.hub import Repo

# Some checkpoints store what follows from the rest: frequencies, or a tied output layer.
SPARE_TENSORS = re.compile(r".*rotary_emb\.inv_freq|lm_head\.weight")


class Rope(BaseModel):
    """How positions are encoded. The defaults of the last three are Llama 3.1's."""

    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveInt = 8192


class LlamaConfig(BaseModel):
    # A field with one allowed value names a feature that the conversion would lose.
    architectures: tuple[Literal["LlamaForCausalLM"]] | None = None
    auto_map: None = None
    quantization_config: None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: Literal[1] = 1

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000
    rope_scaling: Rope = Rope()
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_either_rope_key(cls, data: Any) -> Any:
        """Transformers 5 renamed `rope_scaling`, and both versions write null for "none"."""
        if not isinstance(data, dict):
            return data
        return data | {
            "rope_scaling": data.get("rope_scaling") or data.get("rope_parameters") or {}
        }

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope_base(self) -> float:
        return self.rope_scaling.rope_theta or self.rope_theta

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Llama 3's scaling, which llama.cpp takes as a divisor for each rotary frequency.

        Frequencies that turn often within the original context stay as they are, those that turn
        rarely are slowed by the whole factor, and the ones between are blended.
        """
        rope = self.rope_scaling
        if rope.rope_type != "llama3":
            return None
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return np.asarray(1 / (kept + (1 - kept) / rope.factor), dtype=np.float32)

    def write(self, out: gguf.GGUFWriter) -> None:
        out.add_vocab_size(self.vocab_size)
        out.add_context_length(self.max_position_embeddings)
        out.add_embedding_length(self.hidden_size)
        out.add_feed_forward_length(self.intermediate_size)
        out.add_block_count(self.num_hidden_layers)
        out.add_head_count(self.num_attention_heads)
        out.add_head_count_kv(self.kv_heads)
        out.add_key_length(self.head_size)
        out.add_value_length(self.head_size)
        out.add_layer_norm_rms_eps(self.rms_norm_eps)
        out.add_rope_dimension_count(self.head_size)
        out.add_rope_freq_base(self.rope_base)
        if self.rope_scaling.rope_type == "linear":
            out.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            out.add_rope_scaling_factor(self.rope_scaling.factor)

    def tensors(self) -> list[Tensor]:
        width, inner = self.hidden_size, self.intermediate_size
        queries = self.num_attention_heads * self.head_size
        keys = self.kv_heads * self.head_size
        in_each_layer = [
            ("input_layernorm", "attn_norm", (width,)),
            ("self_attn.q_proj", "attn_q", (queries, width)),
            ("self_attn.k_proj", "attn_k", (keys, width)),
            ("self_attn.v_proj", "attn_v", (keys, width)),
            ("self_attn.o_proj", "attn_output", (width, queries)),
            ("post_attention_layernorm", "ffn_norm", (width,)),
            ("mlp.gate_proj", "ffn_gate", (inner, width)),
            ("mlp.up_proj", "ffn_up", (inner, width)),
            ("mlp.down_proj", "ffn_down", (width, inner)),
        ]
        tensors = [
            Tensor("model.embed_tokens.weight", "token_embd.weight", (self.vocab_size, width)),
            Tensor("model.norm.weight", "output_norm.weight", (width,)),
        ]
        # Without an output layer, llama.cpp uses the embeddings.
        if not self.tie_word_embeddings:
            tensors.append(Tensor("lm_head.weight", "output.weight", (self.vocab_size, width)))
        return tensors + [
            Tensor(
                f"model.layers.{layer}.{source}.weight",
                f"blk.{layer}.{target}.weight",
                shape,
                rotary_head=self.head_size if target in {"attn_q", "attn_k"} else 0,
            )
            for layer in range(self.num_hidden_layers)
            for source, target, shape in in_each_layer
        ]


def read(repo: Repo) -> LlamaConfig:
    config = read_json(repo, "config.json", LlamaConfig)
    if config.head_size % 2 or config.num_attention_heads % config.kv_heads:
        raise UnconvertibleError("its attention heads do not divide evenly")
    return config
