"""The first start with a hub name: download the repo's GGUF, or convert its safetensors."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

from engine.models import hub, quants
from engine.models.convert import convert
from engine.models.convert.refusal import UnconvertibleError
from engine.models.hub_cache import CachedRepo
from engine.models.names import HubName, shards
from engine.models.repo_folder import CONVERTED_QUANT, RepoFolder
from engine.protocol.errors import StartupError


def fetch(name: HubName, folder: RepoFolder) -> Path:
    try:
        repo = hub.Repo(name)
    except hub.HubUnreachableError:
        if path := _downloaded_earlier(name, folder):
            return path
        raise
    folder.create()
    if first := quants.choose(name, repo.files):
        path, *_ = [repo.download(str(shard)).absolute() for shard in shards(first)]
        folder.remember_download(path)
        CachedRepo(name.repo).note_commit(name.revision, repo.commit)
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


def _downloaded_earlier(name: HubName, folder: RepoFolder) -> Path | None:
    """A match among the files that another spelling of the name, or another program, fetched.

    Only commits that the name's own revision has been at count, and the latest of them wins.
    """
    cached = CachedRepo(name.repo)
    whole: dict[PurePosixPath, Path] = {}
    for commit in filter(None, [*folder.commits(), cached.commit_of(name.revision)]):
        files = cached.files(commit)
        whole |= {file: path for file, path in files.items() if set(shards(file)) <= files.keys()}
    with suppress(StartupError):  # the hub may well have the quant that the cache lacks
        if first := quants.choose(name, list(whole)):
            return whole[first]
    return None
