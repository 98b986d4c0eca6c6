"""Keeps conversations on a server that picks its own slots, by noting what was sent there."""

from collections.abc import Iterator
from contextlib import contextmanager

from cachetools import LRUCache

from engine.protocol.blocks import BlockHash
from engine.protocol.events import CacheEvent
from gateway.backends.attempt import Attempt
from gateway.state.index import Holder, Index, Matches

BELIEVED_BLOCKS = 16_384  # about what llama-server's default RAM cache holds of a small model


class Affinity:
    def __init__(self, owner: str, index: Index) -> None:
        self._holder = Holder(owner, "server")
        self._index = index
        self._believed = LRUCache[BlockHash, None](BELIEVED_BLOCKS + 1)

    def usable(self, matches: Matches) -> Matches:
        return {holder: count for holder, count in matches.items() if holder == self._holder}

    @contextmanager
    def running(self, attempt: Attempt) -> Iterator[None]:
        # Recorded beforehand, since the client's next turn may reach another replica at once.
        blocks, owner, place = attempt.fingerprint.blocks, self._holder.owner, self._holder.place
        if new := blocks[attempt.candidate.matches.get(self._holder, 0) :]:
            self._index.change(owner, CacheEvent(place, "add", new))
        try:
            yield
        finally:
            gone = []
            for block in reversed(blocks):  # heads are touched last, so they are forgotten last
                self._believed[block] = None
                if len(self._believed) > BELIEVED_BLOCKS:
                    gone.append(self._believed.popitem()[0])
            if gone:
                self._index.change(owner, CacheEvent(place, "drop", gone))
