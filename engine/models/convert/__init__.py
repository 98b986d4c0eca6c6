"""Turn a repo of Llama or BERT safetensors into one Q8_0 GGUF file."""

from contextlib import closing
from pathlib import Path
from typing import Literal

import gguf
from pydantic import BaseModel

from engine.models.convert import (
    architecture,
    bert,
    segments,
    splitting,
    vocabulary,
    weights,
    wordpiece,
)
from engine.models.convert.refusal import read_json
from engine.models.hub import Repo


class Family(BaseModel):
    model_type: Literal["llama", "bert"]


def convert(repo: Repo, target: Path) -> None:
    """Write the model to `target`. Every reason to refuse is found before weights are fetched."""
    files = weights.files_in(repo)
    family = read_json(repo, "config.json", Family).model_type
    with closing(gguf.GGUFWriter(target, family)) as out:
        out.add_name(repo.id.partition("/")[2])
        out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        out.add_quantization_version(gguf.GGML_QUANT_VERSION)
        (_llama if family == "llama" else _bert)(repo, files, out, scratch=target)


def _llama(repo: Repo, files: list[str], out: gguf.GGUFWriter, scratch: Path) -> None:
    config = architecture.read(repo)
    tensors = weights.plan(repo, files, config.tensors(), architecture.SPARE_TENSORS)
    vocab = vocabulary.read(repo, config)
    config.write(out)
    vocab.write(out, splitting.find(vocab, config, scratch))
    divisors = config.rope_divisors()
    weights.write(out, repo, tensors, {} if divisors is None else {"rope_freqs.weight": divisors})


def _bert(repo: Repo, files: list[str], out: gguf.GGUFWriter, scratch: Path) -> None:
    config = bert.read(repo)
    pooling = bert.pooling(repo, config)
    tensors = weights.plan(repo, files, config.tensors(), bert.SPARE_TENSORS)
    vocab = wordpiece.read(repo, config, scratch)
    config.write(out)
    out.add_pooling_type(pooling)
    vocab.write(out)
    derived = {}
    if config.added_layers:
        words, positions, types = (
            weights.values(repo, table, tensors.pop(table)) for table in list(tensors)[:3]
        )
        derived = segments.tensors(config, words, positions, types, vocab.separator)
    weights.write(out, repo, tensors, derived)
