"""The first start with a hub name: download the repo's GGUF, or convert its safetensors."""

from contextlib import suppress
from pathlib import Path

from engine.models import hub, quants
from engine.models.convert import convert
from engine.models.convert.refusal import UnconvertibleError
from engine.models.names import HubName, shards
from engine.models.repo_folder import CONVERTED_QUANT, RepoFolder
from engine.protocol.errors import StartupError


def fetch(name: HubName, folder: RepoFolder) -> Path:
    try:
        repo = hub.Repo(name)
    except hub.HubUnreachableError:
        if path := _downloaded_earlier(name):
            return path
        raise
    if first := quants.choose(name, repo.files):
        path, *_ = [repo.download(str(shard)).absolute() for shard in shards(first)]
        folder.remember_download(path)
        return path
    try:
        if not folder.accepts_conversion:
            raise UnconvertibleError(f"conversion makes only {CONVERTED_QUANT}, not {name.quant}")
        return folder.convert_once(lambda target: convert(repo, target))
    except UnconvertibleError as error:
        raise StartupError(
            f"{name.repo} has no GGUF file and cannot be converted: {error}. Use a GGUF repo of "
            "this model instead; their names usually end in -GGUF."
        ) from error


def _downloaded_earlier(name: HubName) -> Path | None:
    """A match among the files that another spelling of the name, or another program, fetched."""
    folder, files = hub.downloaded_files(name)
    complete = [file for file in files if set(shards(file)) <= set(files)]
    with suppress(StartupError):  # the hub may well have the quant that the cache lacks
        if first := quants.choose(name, complete):
            return (folder / first).absolute()
    return None
