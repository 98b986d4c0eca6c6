"""What a model spec means: a GGUF file on this machine, or a name on Hugging Face."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TypeVar
from urllib.parse import unquote

from engine.protocol.errors import StartupError

AnyPath = TypeVar("AnyPath", bound=PurePath)

GGUF_MAGIC = b"GGUF"
SHARD_SUFFIX = re.compile(r"-\d{5}-of-(?P<count>\d{5})$")
# GGUF files that accompany a model, by their paths in its repo or folder.
COMPANION = re.compile(
    r"""
    mmproj
    | imatrix(?!.*q\d)  # before a quant, it only says how a real model was made
    | (?<![a-z]) (eagle3|dflash|dspark) (?![a-z])
    | (^|/) (mtp|nextn|draft|projector|imatrix) [-_.] [^/]*$
    | (^|/) (mtp|nextn|eagle|drafts?|drafter|projectors?|loras?|adapters?|vocoder) /
    | (?<![a-z]) (mtp|draft) [-_]? (heads?|only|models?) (?![a-z])
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Elsewhere in a path, these may also mean a whole model that has its draft head inside.
MAYBE_COMPANION = re.compile(
    r"(?<![a-z])(mtp|nextn|draft|drafter|projector)(?![a-z])", re.IGNORECASE
)

_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>[\w.-]+))?"
BARE_NAME = re.compile(_REPO, re.ASCII)
HUB_URL = re.compile(
    rf"(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/){_REPO}"
    r"(/(tree|blob|resolve)/(?P<revision>[^/?#]+)(/(?P<path>[^?#]+))?)?/?([?#].*)?",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class HubName:
    repo: str
    quant: str | None = None
    """Upper case. A URL may put the path of a file or folder in the repo here instead."""
    revision: str = "main"


def hub_name(spec: str) -> HubName | None:
    """The repo that a spec names, or None for a path. What exists on disk is always a path."""
    match = HUB_URL.fullmatch(spec.strip())
    if match is None:
        match = BARE_NAME.fullmatch(spec.strip())
        if match is None or _is_gguf(PurePath(match["repo"])) or os.path.lexists(spec):
            return None
    parts = {key: unquote(value) for key, value in match.groupdict().items() if value}
    quant = parts.get("path", parts.get("quant", "")).strip("/").upper()
    # Ollama's name for the default tag.
    chosen = None if quant in {"", "LATEST"} else quant
    return HubName(parts["repo"], chosen, parts.get("revision", "main"))


def local_path(spec: str) -> Path | None:
    """The checked GGUF file (the first shard) for a spec that is a path; None for a hub name."""
    if hub_name(spec):
        return None
    try:
        # Links stay unresolved: llama.cpp finds the other shards by this file's name.
        path = Path(spec).expanduser().absolute()
        if not spec or not path.exists():
            raise StartupError(
                f"Model '{spec}' not found: give a GGUF file or a Hugging Face owner/repo[:quant]."
            )
        parts = shards(_only_model_in(path) if path.is_dir() else path)
        for part in parts:
            _check(part)
    except (OSError, RuntimeError) as error:  # RuntimeError is for `~nobody`
        raise StartupError(f"Cannot read model '{spec}': {error}") from error
    return parts[0]


def shards(first: AnyPath) -> list[AnyPath]:
    """Every file of the model that this file belongs to, in order."""
    match = SHARD_SUFFIX.search(first.stem)
    count = int(match["count"]) if match else 0
    stems = [f"{model_stem(first)}-{n:05}-of-{count:05}" for n in range(1, count + 1)]
    return [first.with_stem(stem) for stem in stems] or [first]


def display_name(spec: str) -> str:
    """The name that clients see: a hub name as given, or the file's name."""
    path = local_path(spec)
    return spec if path is None else model_stem(path)


def model_stem(file: PurePath) -> str:
    return SHARD_SUFFIX.sub("", file.stem)


def models_among(files: list[AnyPath], asked: str = "") -> list[AnyPath]:
    """The first shard of each model among these relative paths.

    One that may be a companion counts only if there is no other, or if what was `asked` says so.
    """
    models = sorted({shards(f)[0] for f in files if _is_gguf(f) and not is_companion(f)})
    certain = [model for model in models if not MAYBE_COMPANION.search(str(model))]
    return certain if certain and not MAYBE_COMPANION.search(asked) else models


def is_companion(file: PurePath) -> bool:
    return COMPANION.search(file.as_posix()) is not None


def _is_gguf(file: PurePath) -> bool:
    return file.suffix.lower() == ".gguf"


def _only_model_in(folder: Path) -> Path:
    models = models_among([Path(f.name) for f in folder.iterdir() if not f.name.startswith(".")])
    if not models:
        raise StartupError(f"The folder {folder} holds no GGUF model.")
    if len(models) > 1:
        found = ", ".join(model.name for model in models)
        raise StartupError(f"The folder {folder} holds several models. Name one of: {found}")
    return folder / models[0]


def _check(file: Path) -> None:
    if not file.exists():
        raise StartupError(f"A part of the model is missing: {file}")
    if file.is_file():
        with file.open("rb") as stream:
            if stream.read(len(GGUF_MAGIC)) == GGUF_MAGIC:
                return
    raise StartupError(f"{file} is not a GGUF file.")
