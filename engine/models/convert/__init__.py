"""Turn a repo of Llama-architecture safetensors into one Q8_0 GGUF file."""

from contextlib import closing
from pathlib import Path

import gguf

from engine.models.convert import architecture, splitting, vocabulary, weights
from engine.models.hub import Repo


def convert(repo: Repo, target: Path) -> None:
    """Write the model to `target`. Every reason to refuse is found before weights are fetched."""
    files = weights.files_in(repo)
    config = architecture.read(repo)
    tensors = weights.plan(repo, files, config)
    vocab = vocabulary.read(repo, config)
    rule = splitting.find(vocab, config, scratch=target)

    with closing(gguf.GGUFWriter(target, "llama")) as out:
        out.add_name(repo.id.partition("/")[2])
        out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        out.add_quantization_version(gguf.GGML_QUANT_VERSION)
        config.write(out)
        vocab.write(out, rule)
        weights.write(out, tensors, {file: repo.download(file) for file in files}, config)
