"""What the cache tells the gateway's index."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from engine.protocol.blocks import BlockHash, Chain

BLOCKS_PER_PART = 1024


class CacheEvent(NamedTuple):
    place: str  # `slot:N`, `ram` or `disk`
    change: Literal["hold", "add", "drop"]  # `hold` replaces everything that the place had
    blocks: Chain

    def parts(self) -> Iterator["CacheEvent"]:
        """The same change as events small enough for one line, or one Redis command."""
        for start in range(0, len(self.blocks) or 1, BLOCKS_PER_PART):
            change = "add" if start and self.change == "hold" else self.change
            yield CacheEvent(self.place, change, self.blocks[start : start + BLOCKS_PER_PART])

    def apply(self, held: set[BlockHash]) -> None:
        if self.change == "hold":
            held.clear()
        if self.change == "drop":
            held.difference_update(self.blocks)
        else:
            held.update(self.blocks)


Publish = Callable[[CacheEvent], None]
