"""Keeps conversations on a server that picks its own slots, by noting what was sent there."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.cache.blocks import BlockHash
from engine.cache.events import CacheEvent
from gateway.backends.placement import Placement
from gateway.lru import Lru
from gateway.state.index import Holder, Index, Matches

BELIEVED_BLOCKS = 16_384  # about what llama-server's default RAM cache holds of a small model


class Affinity:
    def __init__(self, owner: str, index: Index) -> None:
        self._holder = Holder(owner, "server")
        self._index = index
        self._believed = Lru[BlockHash, None](BELIEVED_BLOCKS)

    def usable(self, matches: Matches) -> Matches:
        return {holder: count for holder, count in matches.items() if holder == self._holder}

    @contextmanager
    def running(self, placement: Placement) -> Iterator[None]:
        # Recorded beforehand, since the client's next turn may reach another replica at once.
        blocks, (owner, place) = placement.fingerprint.blocks, self._holder
        if new := blocks[placement.matches.get(self._holder, 0) :]:
            self._index.change(owner, CacheEvent(place, "add", new))
        try:
            yield
        finally:
            # Heads are touched last, so that they are forgotten last.
            if gone := [
                old for block in reversed(blocks) for old in self._believed.put(block, None)
            ]:
                self._index.change(owner, CacheEvent(place, "drop", gone))
