"""What the cache folder remembers about a hub name, so that later starts need no network."""

import os
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from engine.models.names import HubName, shards

CONVERTED_QUANT = "Q8_0"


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
        first = Path(os.fsdecode(self._note.read_bytes()))
        return first if all(shard.is_file() for shard in shards(first)) else None

    def remember_download(self, first: Path) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._note.write_bytes(os.fsencode(first))

    def convert_once(self, write: Callable[[Path], None]) -> Path:
        """Run `write` unless another process gets there first. The model appears only whole."""
        self._folder.mkdir(parents=True, exist_ok=True)
        # One fixed name, so that what a killed process left is overwritten by the next.
        partial = self._folder / "converting.partial"
        with FileLock(self._folder / "converting.lock"):
            if not self._converted.is_file():
                try:
                    write(partial)
                    with partial.open("rb") as written:
                        os.fsync(written)
                    partial.replace(self._converted)
                finally:
                    partial.unlink(missing_ok=True)
        return self._converted
