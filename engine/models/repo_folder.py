"""What the cache folder remembers about a hub name, so that later starts need no network."""

import os
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from engine.models.hub_cache import CachedRepo, place_in_repo, remove_unless_locked
from engine.models.names import HubName, is_companion, shards

CONVERTED_QUANT = "Q8_0"
PARTIAL, LOCK = "converting.partial", "converting.lock"


class RepoFolder:
    """A repo's folder: its converted model, or a note for each quant of where it was downloaded."""

    def __init__(self, name: HubName, cache_dir: Path) -> None:
        version = [] if name.revision == "main" else [quote(name.revision, safe="")]
        owner, title = name.repo.split("/")
        self._folder = cache_dir / "models" / "--".join([owner, title, *version])
        self._converted = self._folder / f"{title}-{CONVERTED_QUANT}.gguf"
        self._note = self._folder / f"{quote(name.quant or 'default', safe='')}.path"
        self.accepts_conversion = name.quant in {None, CONVERTED_QUANT}

    def find(self) -> Path | None:
        if self.accepts_conversion and self._converted.is_file():
            return self._converted
        if not self._note.is_file():
            return None
        first = _read(self._note)
        _, file = place_in_repo(first)
        is_whole = all(shard.is_file() for shard in shards(first))
        return first if is_whole and not is_companion(file) else None

    def commits(self) -> list[str]:
        """Those that this revision was at when it was downloaded from, the earliest first."""
        notes = sorted(self._folder.glob("*.path"), key=lambda note: note.stat().st_mtime_ns)
        return [place_in_repo(_read(note))[0] for note in notes]

    def create(self) -> None:
        """Before any download, so that `remove_leftovers` knows of the repo."""
        self._folder.mkdir(parents=True, exist_ok=True)

    def remember_download(self, first: Path) -> None:
        self._note.write_bytes(os.fsencode(first))

    def convert_once(self, write: Callable[[Path], None]) -> Path:
        """Run `write` unless another process gets there first. The model appears only whole."""
        self.create()
        partial = self._folder / PARTIAL
        with FileLock(self._folder / LOCK):
            if not self._converted.is_file():
                try:
                    write(partial)
                    with partial.open("rb") as written:
                        os.fsync(written)
                    partial.replace(self._converted)
                finally:
                    partial.unlink(missing_ok=True)
        return self._converted


def remove_leftovers(cache_dir: Path) -> None:
    """The partial files of downloads and conversions that were killed, whatever their model."""
    for folder in cache_dir.glob("models/*--*"):
        if (folder / PARTIAL).exists():
            remove_unless_locked(folder / PARTIAL, folder / LOCK)
        owner, title, *_ = folder.name.split("--")
        CachedRepo(f"{owner}/{title}").remove_partial_downloads()


def _read(note: Path) -> Path:
    return Path(os.fsdecode(note.read_bytes()))
