"""One model on one server, for as long as that server's process lives."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from engine.errors import Json
from gateway.backends.client import Client
from gateway.backends.load import Load
from gateway.backends.profile import Profile
from gateway.backends.tokenizers import SegmentTokenizer, Tokenizer, WorkerTokenizer


@dataclass
class Abilities:
    """What trying the server out has shown."""

    takes_late_system: bool = True
    embeds: bool = False
    has_slot_files: bool = False
    keeps_slots: bool | None = None
    """Whether an idle slot keeps its contents while others work. None until it can be told."""
    adapters: str = ""
    """The LoRA adapters that it has loaded, as it lists them. Empty if there are none."""


@dataclass(eq=False)
class Backend:
    name: str
    client: Client
    profile: Profile
    abilities: Abilities = field(default_factory=Abilities)
    team: str | None = None
    slot_file_budget: int = 0
    is_supervised: bool = False
    is_up: bool = True
    load: Load = field(default_factory=Load)
    statistics: dict[str, float] = field(default_factory=dict)
    created: int = field(default_factory=lambda: int(time.time()))

    @cached_property
    def owner(self) -> str:
        """Its name in the index. A restart makes a new one, so stale entries are never found."""
        return f"{self.name}/{self.profile.identity[:8]}/{self.profile.boot}"

    @cached_property
    def disk_owner(self) -> str | None:
        disk = self.profile.engine.get("disk")
        return f"disk/{disk}" if disk else None

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.profile.kind == "worker":
            return WorkerTokenizer(self.client)
        return SegmentTokenizer(self.post) if self.profile.kind == "llama-server" else None

    @property
    def capabilities(self) -> frozenset[str]:
        return self.profile.capabilities | ({"embedding"} if self.abilities.embeds else set())

    async def get(self, path: str) -> Any:
        return await self.client.get(path, **self._routing)

    async def post(self, path: str, body: Json, **query: str) -> Any:
        addressed = body | {"model": self.profile.remote_model}
        return await self.client.post(path, addressed, **self._routing, **query)

    @property
    def _routing(self) -> dict[str, str]:
        """A router would load a model just to answer one of the gateway's own questions."""
        is_routed, model = self.profile.is_routed, self.profile.remote_model
        return {"model": model, "autoload": "false"} if is_routed else {}
