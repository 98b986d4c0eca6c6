"""The calls that only llama-server has."""

from typing import Any, NamedTuple

from engine.protocol.errors import Json, RequestError
from engine.protocol.tokens import Tokens
from gateway.backends.backend import Backend
from gateway.backends.client import ForbiddenError

# `/slots` shows each slot's last seed. This one says that nobody's prompt has been there yet.
UNUSED_SEED = 0x7761726D


class SlotView(NamedTuple):
    number: int
    is_busy: bool
    task: int
    """The number of its latest task, which only grows while a model is loaded. -1 for none."""
    tokens: int | None
    """Older builds do not say."""
    has_served: bool


class Api:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.has_slot_actions = self.embeds = self.reranks = False
        self.probe_file = file_name(backend.lasting_name, "probe")

    async def find_routes(self) -> None:
        saving = await self._status("/slots/0", {"filename": "not/valid"}, action="save")
        self.has_slot_actions = saving == 400
        self.embeds = await self._status("/v1/embeddings", {}) == 400
        self.reranks = self.embeds and await self._status("/v1/rerank", {}) == 400

    async def _status(self, path: str, body: Json, **query: str) -> int:
        """For a request that is refused either way, it tells whether the route is switched on."""
        try:
            await self.backend.post(path, body, **query)
        except (RequestError, ForbiddenError) as error:
            return error.status
        return 200

    async def adapters(self) -> str:
        """The LoRA adapters with their default scales, as it lists them. Empty if it has none."""
        try:
            return str(await self.backend.get("/lora-adapters") or "")
        except RequestError:
            return ""
        except ForbiddenError:  # by a proxy in front of it
            return "unlisted"

    async def slots(self) -> list[SlotView]:
        """Empty under `--no-slots`. Asking wakes a sleeping server."""
        try:
            return [*map(_view, await self.backend.get("/slots"))]
        except (RequestError, ForbiddenError, LookupError, TypeError, AttributeError):
            return []

    async def tokens_in(self, slot: SlotView) -> int | None:
        if slot.tokens is not None or not self.has_slot_actions:
            return slot.tokens
        return int((await self.act(slot.number, "save", self.probe_file))["n_saved"])

    async def compute(self, slot: int, prompt: Tokens, **fields: Any) -> Json:
        """Leaves the slot with exactly these tokens."""
        body = {"prompt": prompt.tolist(), "n_predict": 0, "id_slot": slot, "cache_prompt": True}
        return dict(await self.backend.post("/completion", body | {"n_cache_reuse": 0} | fields))

    async def act(self, slot: int, action: str, file: str = "") -> Json:
        return dict(await self.backend.post(f"/slots/{slot}", {"filename": file}, action=action))


def file_name(server: str, suffix: str) -> str:
    return f"warmslot-v1-{server}-{suffix}.bin"


def _view(slot: Json) -> SlotView:
    task = slot.get("id_task", -1)
    tokens = slot.get("n_prompt_tokens") if task >= 0 else 0
    has_served = task >= 0 and slot.get("params", {}).get("seed") != UNUSED_SEED
    return SlotView(slot["id"], slot["is_processing"], task, tokens, has_served)
