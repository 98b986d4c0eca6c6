"""Match a checkpoint's tensors to llama.cpp's, and quantize them one at a time."""

from dataclasses import dataclass
from math import prod
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 that safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open

from engine.models.convert.architecture import LlamaConfig
from engine.models.convert.refusal import UnconvertibleError, read_json
from engine.models.hub import Repo

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
FLOAT_TYPES = {"BF16", "F16", "F32"}
Q8_0, F32 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.F32
ROWS_AT_ONCE = 1024


class ShardIndex(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Tensor:
    source: str
    target: str
    shape: tuple[int, ...]
    rotary: bool = False

    @property
    def stored_as(self) -> gguf.GGMLQuantizationType:
        """Norms, and rows that do not divide into blocks, keep their full precision."""
        block, _ = gguf.GGML_QUANT_SIZES[Q8_0]
        return Q8_0 if len(self.shape) == 2 and self.shape[1] % block == 0 else F32

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.stored_as)


def files_in(repo: Repo) -> list[str]:
    if repo.has(SINGLE_FILE):
        return [SINGLE_FILE]
    if repo.has(SHARD_INDEX):
        return sorted(set(read_json(repo, SHARD_INDEX, ShardIndex).weight_map.values()))
    raise UnconvertibleError("it has no safetensors weights")


def plan(repo: Repo, files: list[str], config: LlamaConfig) -> dict[Tensor, str]:
    """The file that holds each tensor. The checkpoint must be exactly what its config describes."""
    found = {name: (file, info) for file in files for name, info in repo.tensors(file).items()}
    planned = {}
    for tensor in _tensors_of(config):
        if tensor.source not in found:
            raise UnconvertibleError(f"it lacks the tensor {tensor.source}")
        planned[tensor], info = found.pop(tensor.source)
        if info.dtype not in FLOAT_TYPES:
            raise UnconvertibleError(f"{tensor.source} is {info.dtype}, not BF16, F16 or F32")
        if tuple(info.shape) != tensor.shape:
            raise UnconvertibleError(f"the shape of {tensor.source} disagrees with config.json")
    for name in found:
        # Some checkpoints store what follows from the rest: frequencies, or a tied output layer.
        if not name.endswith("rotary_emb.inv_freq") and name != "lm_head.weight":
            raise UnconvertibleError(f"the tensor {name} is not part of a plain Llama")
    return planned


def write(
    out: gguf.GGUFWriter, tensors: dict[Tensor, str], paths: dict[str, Path], config: LlamaConfig
) -> None:
    """Finish the file. Its header lists every tensor, so their data can follow as it is made."""
    for tensor in tensors:
        shape = tensor.byte_shape
        out.add_tensor_info(tensor.target, shape, np.dtype(np.uint8), prod(shape), tensor.stored_as)
    divisors = config.rope_divisors()
    if divisors is not None:
        out.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for tensor, file in track(tensors.items(), "Converting to Q8_0", console=Console(stderr=True)):
        try:
            data = _quantized(tensor, paths[file])
        except SafetensorError as error:
            raise UnconvertibleError(f"{paths[file]} is damaged ({error})") from error
        out.write_tensor_data(_interleaved(data, config.head_size) if tensor.rotary else data)
    if divisors is not None:
        out.write_tensor_data(divisors)


def _quantized(tensor: Tensor, file: Path) -> NDArray[np.uint8]:
    """A few rows at a time: a large embedding table would take gigabytes as float32."""
    with safe_open(file, framework="numpy") as checkpoint:
        source, rows = checkpoint.get_slice(tensor.source), tensor.shape[0]
        pieces = (
            source[start : min(start + ROWS_AT_ONCE, rows)].astype(np.float32)
            for start in range(0, rows, ROWS_AT_ONCE)
        )
        return np.concatenate([gguf.quantize(p, tensor.stored_as).view(np.uint8) for p in pieces])


def _interleaved(rows: NDArray[np.uint8], head_size: int) -> NDArray[np.uint8]:
    """Transformers rotates a head's first half against its second; llama.cpp rotates neighbours."""
    halves = rows.reshape(-1, 2, head_size // 2, rows.shape[1])
    return halves.swapaxes(1, 2).reshape(rows.shape)


def _tensors_of(config: LlamaConfig) -> list[Tensor]:
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_size
    keys = config.kv_heads * config.head_size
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
        Tensor("model.embed_tokens.weight", "token_embd.weight", (config.vocab_size, width)),
        Tensor("model.norm.weight", "output_norm.weight", (width,)),
    ]
    # Without an output layer, llama.cpp uses the embeddings.
    if not config.tie_word_embeddings:
        tensors.append(Tensor("lm_head.weight", "output.weight", (config.vocab_size, width)))
    return tensors + [
        Tensor(
            f"model.layers.{layer}.{source}.weight",
            f"blk.{layer}.{target}.weight",
            shape,
            rotary=target in {"attn_q", "attn_k"},
        )
        for layer in range(config.num_hidden_layers)
        for source, target, shape in in_each_layer
    ]
