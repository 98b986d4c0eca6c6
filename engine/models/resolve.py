"""From a spec to a GGUF file, by the cheapest way that works."""

from pathlib import Path

from engine.models.names import hub_name, local_path
from engine.models.repo_folder import RepoFolder, remove_leftovers
from engine.protocol.errors import StartupError


def resolve(spec: str, cache_dir: Path) -> Path:
    """The model's GGUF file, or its first shard."""
    if path := local_path(spec):
        return path
    name = hub_name(spec)
    assert name is not None
    cache_dir = cache_dir.expanduser().absolute()
    folder = RepoFolder(name, cache_dir)
    try:
        remove_leftovers(cache_dir)
        if path := folder.find():
            return path
        # Imported late: its libraries take longer to load than all the rest of a warm start.
        from engine.models.fetch import fetch

        return fetch(name, folder)
    except OSError as error:
        raise StartupError(f"Cannot store {name.repo}: {error}") from error
