"""One model on one server, for as long as that server's process lives."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from engine.protocol.errors import Json, RequestError
from gateway.backends.client import BackendError, Client
from gateway.backends.load import Load
from gateway.backends.profile import Profile, digest

if TYPE_CHECKING:
    from gateway.backends.driver import Driver

SLOT_FIELDS = ("id", "n_ctx", "is_processing", "n_prompt_tokens")  # the others can hold a prompt
SLOTS_SECONDS = 2


@dataclass(eq=False)
class Backend:
    name: str
    client: Client
    profile: Profile
    team: str | None = None
    slot_file_budget: int = 0
    is_supervised: bool = False
    has_one_pool: bool = False
    """Whether a llama-server's slots share their cells. Only whoever started it can know."""
    home: str = ""
    """Tells a llama-server of ours from its namesakes at other replicas."""
    is_up: bool = True
    driver: "Driver" = field(init=False)
    load: Load = field(default_factory=Load)
    created: int = field(default_factory=lambda: int(time.time()))

    @cached_property
    def owner(self) -> str:
        """Its name in the index. A restart makes a new one, so stale entries are never found."""
        return f"{self.name}/{self.profile.identity[:8]}/{self.profile.boot}"

    @cached_property
    def lasting_name(self) -> str:
        """Its name in the ledger and in slot files, which a restart does not change."""
        return digest(self.home or self.name, self.profile.remote_model)[:16]

    @property
    def capabilities(self) -> frozenset[str]:
        if self.driver.reranks:  # its other routes answer too, but with noise
            return frozenset({"rerank"})
        return self.profile.capabilities | ({"embedding"} if self.driver.embeds else set())

    async def slots(self) -> list[Json]:
        with suppress(BackendError, RequestError, TimeoutError):
            async with asyncio.timeout(SLOTS_SECONDS):
                return [
                    {key: slot[key] for key in SLOT_FIELDS if key in slot} | {"backend": self.name}
                    for slot in await self.get("/slots")
                ]
        return []

    async def get(self, path: str) -> Any:
        return await self.client.get(path, **self.profile.routing)

    async def post(self, path: str, body: Json, **query: str) -> Any:
        addressed = body | {"model": self.profile.remote_model}
        return await self.client.post(path, addressed, **self.profile.routing, **query)
