"""Match a checkpoint's tensors to llama.cpp's, and quantize them one at a time."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 that safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open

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
    rotary_head: int = 0
    """The size of its heads, if positions rotate them."""
    is_exact: bool = False

    @property
    def stored_as(self) -> gguf.GGMLQuantizationType:
        """Norms, and rows that do not divide into blocks, keep their full precision."""
        block, _ = gguf.GGML_QUANT_SIZES[Q8_0]
        has_blocks = len(self.shape) == 2 and self.shape[1] % block == 0
        return Q8_0 if has_blocks and not self.is_exact else F32

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.stored_as)


def files_in(repo: Repo) -> list[str]:
    if repo.has(SINGLE_FILE):
        return [SINGLE_FILE]
    if repo.has(SHARD_INDEX):
        return sorted(set(read_json(repo, SHARD_INDEX, ShardIndex).weight_map.values()))
    raise UnconvertibleError("it has no safetensors weights")


def plan(
    repo: Repo, files: list[str], tensors: list[Tensor], spare: re.Pattern[str]
) -> dict[Tensor, str]:
    """The file that holds each tensor. The checkpoint must be exactly what its config describes."""
    found = {name: (file, info) for file in files for name, info in repo.tensors(file).items()}
    planned = {}
    for tensor in tensors:
        if tensor.source not in found:
            raise UnconvertibleError(f"it lacks the tensor {tensor.source}")
        planned[tensor], info = found.pop(tensor.source)
        if info.dtype not in FLOAT_TYPES:
            raise UnconvertibleError(f"{tensor.source} is {info.dtype}, not BF16, F16 or F32")
        if tuple(info.shape) != tensor.shape:
            raise UnconvertibleError(f"the shape of {tensor.source} disagrees with config.json")
    for name in found:
        if not spare.fullmatch(name):
            raise UnconvertibleError(f"the tensor {name} is not part of its plain architecture")
    return planned


def write(
    out: gguf.GGUFWriter,
    repo: Repo,
    tensors: dict[Tensor, str],
    derived: Mapping[str, NDArray[Any]],
) -> None:
    """Finish the file. Its header lists every tensor, so their data can follow as it is made."""
    paths = {file: repo.download(file) for file in sorted(set(tensors.values()))}
    for tensor in tensors:
        shape = tensor.byte_shape
        out.add_tensor_info(tensor.target, shape, np.dtype(np.uint8), prod(shape), tensor.stored_as)
    for name, array in derived.items():
        out.add_tensor_info(name, array.shape, array.dtype, array.nbytes)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for tensor, file in track(tensors.items(), "Converting to Q8_0", console=Console(stderr=True)):
        pieces = _pieces(tensor, paths[file])
        data = np.concatenate([gguf.quantize(p, tensor.stored_as).view(np.uint8) for p in pieces])
        head = tensor.rotary_head
        out.write_tensor_data(_interleaved(data, head) if head else data)
    for array in derived.values():
        out.write_tensor_data(array)


def values(repo: Repo, tensor: Tensor, file: str) -> NDArray[np.float32]:
    return np.concatenate([*_pieces(tensor, repo.download(file))])


def _pieces(tensor: Tensor, file: Path) -> Iterator[NDArray[np.float32]]:
    """A few rows at a time: a large embedding table would take gigabytes as float32."""
    try:
        with safe_open(file, framework="numpy") as checkpoint:
            source, rows = checkpoint.get_slice(tensor.source), tensor.shape[0]
            for start in range(0, rows, ROWS_AT_ONCE):
                yield source[start : min(start + ROWS_AT_ONCE, rows)].astype(np.float32)
    except SafetensorError as error:
        raise UnconvertibleError(f"{file} is damaged ({error})") from error


def _interleaved(rows: NDArray[np.uint8], head_size: int) -> NDArray[np.uint8]:
    """Transformers rotates a head's first half against its second; llama.cpp rotates neighbours."""
    halves = rows.reshape(-1, 2, head_size // 2, rows.shape[1])
    return halves.swapaxes(1, 2).reshape(rows.shape)
