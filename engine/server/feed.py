"""`GET /cache/events`: what each slot and tier holds, and then every change, a line each."""

import asyncio
from collections import Counter
from collections.abc import Sequence

import orjson
from aiohttp import web

from engine.cache.stores.catalog import Catalog
from engine.cache.stores.store import BlockStore
from engine.protocol.blocks import BlockHash, pack
from engine.protocol.events import CacheEvent
from engine.server.mailbox import Mailbox

MAX_BACKLOG = 100_000


class JointRam:
    """Reports as RAM's all that RAM or a slot holds.

    A conversation may have its head in a slot and its tail in RAM. The gateway's index takes it
    that whoever has a block has those before it too.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._places: dict[str, set[BlockHash]] = {}
        self._copies = Counter[BlockHash]()

    def translate(self, event: CacheEvent) -> list[CacheEvent]:
        held, blocks = self._places.setdefault(event.place, set()), set(event.blocks)
        gained = set() if event.change == "drop" else blocks - held
        lost = held - blocks if event.change == "hold" else set()
        lost |= blocks & held if event.change == "drop" else set()
        event.apply(held)
        self._copies.update(gained)
        self._copies.subtract(lost)
        added = [block for block in gained if self._copies[block] == 1]
        dropped = [block for block in lost if not self._copies[block]]
        for block in dropped:
            del self._copies[block]
        changes = CacheEvent(self._name, "add", added), CacheEvent(self._name, "drop", dropped)
        own = [] if event.place == self._name else [event]
        return [*own, *(change for change in changes if change.blocks)]


class Feed:
    def __init__(self) -> None:
        self._mailbox = Mailbox[CacheEvent]()
        self.publish = self._mailbox.post
        self._places: dict[str, set[BlockHash]] = {}
        self._shared: dict[str, BlockStore] = {}
        """Other workers change these too, so they are read afresh for each listener."""
        self._listeners: set[asyncio.Queue[CacheEvent]] = set()

    async def run(self, stores: Sequence[BlockStore]) -> None:
        self._shared = {store.name: store for store in stores if store.shared_as}
        ram = next((JointRam(store.name) for store in stores if not store.shared_as), None)
        while True:
            for event in await self._mailbox.take_all():
                is_shared = event.place in self._shared
                for change in ram.translate(event) if ram and not is_shared else [event]:
                    self._pass_on(change)

    def _pass_on(self, event: CacheEvent) -> None:
        if event.place not in self._shared:
            event.apply(self._places.setdefault(event.place, set()))
        for listener in list(self._listeners):
            listener.put_nowait(event)
            if listener.qsize() > MAX_BACKLOG:
                self._listeners.discard(listener)

    async def serve(self, request: web.Request) -> web.StreamResponse:
        listener = asyncio.Queue[CacheEvent]()
        places = {place: list(blocks) for place, blocks in self._places.items()}
        self._listeners.add(listener)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        try:
            for name, store in self._shared.items():
                places[name] = await asyncio.to_thread(_all_keys, store)
            await response.prepare(request)
            for place, blocks in places.items():
                await response.write(_lines(CacheEvent(place, "hold", blocks)))
            while listener in self._listeners:
                await response.write(_lines(await listener.get()))
        except ConnectionError:
            pass  # the gateway has gone
        finally:
            self._listeners.discard(listener)
        return response


def _all_keys(store: BlockStore) -> list[BlockHash]:
    return store.query(Catalog.all_keys) or []


def _lines(event: CacheEvent) -> bytes:
    parts = ([part.place, part.change, pack(part.blocks)] for part in event.parts())
    return b"".join(orjson.dumps(part, option=orjson.OPT_APPEND_NEWLINE) for part in parts)
