"""A worker's LoRA adapters, as its settings list them."""

from engine.llama.adapters import LoraAdapter
from engine.llama.model import Model
from engine.protocol.adapters import Adapters, Scaled
from engine.protocol.errors import Json
from engine.protocol.settings import WorkerSettings
from engine.worker.identity import identity

LISTED_METADATA = ("task_name", "prompt_prefix")


class LoadedAdapters:
    def __init__(self, model: Model, settings: WorkerSettings) -> None:
        self.defaults: list[Scaled] = []
        """In the order of their ids."""
        self._by_digest: dict[str, list[LoraAdapter]] = {}
        """A file that is listed twice is loaded twice, and counts twice."""
        self.listing: list[Json] = []
        """As llama-server's `/lora-adapters`."""
        for number, listed in enumerate(settings.lora):
            adapter = LoraAdapter(model, listed.path)
            digest = identity(listed.path, settings.cache_dir)
            scale = 0.0 if settings.lora_init_without_apply else listed.scale
            self.defaults.append(Scaled(digest, scale))
            self._by_digest.setdefault(digest, []).append(adapter)
            about = {key: adapter.metadata(f"adapter.lora.{key}") for key in LISTED_METADATA}
            self.listing.append({"id": number, "path": listed.path.name, "scale": scale} | about)

    def weights(self, adapters: Adapters) -> list[tuple[LoraAdapter, float]]:
        copies = {digest: iter(self._by_digest[digest]) for digest, _ in adapters}
        return [(next(copies[digest]), scale) for digest, scale in adapters]
