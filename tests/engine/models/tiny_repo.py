"""A random-weight Llama in the files that Transformers would save, for tests to vary."""

import json
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import safetensors.numpy
from gguf.vocab import bytes_to_unicode

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "rope_scaling": None,
}
SPECIAL = ["<s>", "<stop>", "<handoff>", "<done>"]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}


def tokenizer(alphabet, merges, model=None, **components):
    tokens = [*SPECIAL, *alphabet, *(merge.replace(" ", "") for merge in merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": text, "special": True} | flags for i, text in enumerate(SPECIAL)]
    vocab = {text: i for i, text in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": added,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges} | (model or {}),
    } | components


def byte_level(pattern=None, **components):
    """GPT-2's kind of tokenizer, with merges that only some ways of splitting let through."""
    steps = [BYTE_LEVEL | {"use_regex": pattern is None}]
    if pattern:
        split = {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps.insert(0, {"type": "Split"} | split)
    merges = ["4 4", "44 44", "Ġ t", "h e", "Ġt he", "Ġ Ġ", "Ċ Ċ", ": Ċ", "( s", "Ġ 1"]
    splitter = {"type": "Sequence", "pretokenizers": steps}
    return tokenizer(bytes_to_unicode().values(), merges, pre_tokenizer=splitter, **components)


def sentencepiece(space_prefix):
    """Llama 2's kind. `h e` outranks `t h`, so the order of the merges shows in "the"."""
    steps = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    if space_prefix:
        steps.insert(0, {"type": "Prepend", "prepend": "▁"})
    return tokenizer(
        [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁then"],
        ["h e", "t h", "▁ ▁", "e n"],
        model={"byte_fallback": True},
        normalizer={"type": "Sequence", "normalizers": steps},
    )


def random_weights(config, dtype):
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = (config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": (
            random.normal(0, shape[1] ** -0.5, shape) if shape[1:] else random.normal(1, 0.2, shape)
        ).astype(dtype)
        for name, shape in shapes.items()
    }


@dataclass
class TinyRepo:
    config: dict = field(default_factory=dict)
    tokenizer: dict = field(default_factory=byte_level)
    tensors: dict = field(default_factory=dict)
    """Tensors to add or replace. None removes one."""
    extra_files: dict = field(default_factory=dict)
    """Files to add or replace, as bytes or JSON. None removes one."""
    dtype: type = ml_dtypes.bfloat16
    sharded: bool = False

    def __post_init__(self):
        self.config = CONFIG | self.config
        tensors = random_weights(self.config, self.dtype) | self.tensors
        self.tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def files(self):
        files = {
            "config.json": self.config,
            "tokenizer.json": self.tokenizer,
            "tokenizer_config.json": {"eos_token": "<stop>"},
        }
        files |= self._shards() if self.sharded else {"model.safetensors": self._saved()}
        return {
            name: content if isinstance(content, bytes) else json.dumps(content).encode()
            for name, content in (files | self.extra_files).items()
            if content is not None
        }

    def _saved(self, names=None):
        return safetensors.numpy.save({name: self.tensors[name] for name in names or self.tensors})

    def _shards(self):
        groups = {f"model-{n + 1}.safetensors": list(self.tensors)[n::3] for n in range(3)}
        index = {"weight_map": {name: file for file, names in groups.items() for name in names}}
        shards = {file: self._saved(names) for file, names in groups.items()}
        return shards | {"model.safetensors.index.json": index}
