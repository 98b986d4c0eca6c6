"""What it takes to run one model."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.models.names import local_path, shards
from engine.protocol.errors import StartupError
from engine.protocol.settings import DISK_FOLDER
from engine.protocol.survey import Memory, Survey
from gateway.backends.local.supervisor import Supervisor
from gateway.config.settings import LocalModel, Settings

MOST_DISK_BY_DEFAULT = 32 * 2**30
SHARE_OF_FREE_SPACE = 4
SLOTS_FOLDER = "slots-v1"  # in the cache folder; its name has the layout's version


@dataclass(frozen=True)
class Grant:
    """A model's part of the machine."""

    memory: Memory
    models: int = 1
    """How many may come to be loaded together."""
    weights_in_ram: int | None = None
    """None is all of them."""


class Launcher(ABC):
    supervisors: Sequence[Supervisor]

    def __init__(self, model: LocalModel, settings: Settings) -> None:
        self.model = model
        self.settings = settings

    @abstractmethod
    def weight_bytes(self) -> int:
        """Of the files that are here already."""

    @abstractmethod
    async def fetch(self, *, is_offline: bool = False) -> bool:
        """Get and check its files. False if that would take the network."""

    @abstractmethod
    async def survey(self, grant: Grant) -> Survey:
        """Raises StartupError wherever a start would fail."""

    @abstractmethod
    def configure(self, grant: Grant) -> None:
        """Get the supervisors ready for a start."""

    def task(self) -> str:
        """As far as its settings say."""
        model = self.model
        return "rerank" if model.reranking else "embedding" if model.embeddings else "completion"

    def idle_seconds(self) -> float | None:
        return self.model.idle_unload

    def traits(self) -> dict[str, Any]:
        """What its backends are told beyond their profile."""
        return {}


def bytes_of(spec: str | Path) -> int:
    with suppress(StartupError, OSError):
        if path := local_path(str(spec)):
            return sum(shard.stat().st_size for shard in shards(path))
    return 0


def disk_budget(settings: Settings) -> int:
    """What the cache already holds counts as free, or its budget would shrink at each start."""
    folder = settings.cache_dir
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"Cannot use --cache-dir {folder}: {error.strerror}") from None
    if settings.cache_disk is not None:
        return settings.cache_disk
    held = 0
    with suppress(OSError):
        for file in (*folder.glob(f"{DISK_FOLDER}/*"), *folder.glob(f"{SLOTS_FOLDER}/*/*")):
            held += file.stat().st_size
    free = shutil.disk_usage(folder).free
    return min(MOST_DISK_BY_DEFAULT, (free + held) // SHARE_OF_FREE_SPACE)
