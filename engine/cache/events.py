"""What the cache tells the gateway's index."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from engine.cache.blocks import BlockHash, Chain


class CacheEvent(NamedTuple):
    place: str  # `slot:N`, `ram` or `disk`
    change: Literal["hold", "add", "drop"]  # `hold` replaces everything that the place had
    blocks: Chain

    def apply(self, held: set[BlockHash]) -> None:
        if self.change == "hold":
            held.clear()
        if self.change == "drop":
            held.difference_update(self.blocks)
        else:
            held.update(self.blocks)


Publish = Callable[[CacheEvent], None]
