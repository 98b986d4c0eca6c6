"""The prefix map: which slot, tier or file holds which blocks.

It holds hashes and never text, and it is only a hint. A stale entry costs time, but backends
compare real tokens, so it cannot change an answer.
"""

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, cast

from engine.protocol.blocks import BlockHash, Chain
from engine.protocol.events import CacheEvent

Kind = Literal["slot", "running", "preamble", "ram", "disk", "file", "server"]
"""Nearest first. `running` is a request that can be joined, and a `server` picks its own slots."""


class Holder(NamedTuple):
    owner: str  # a backend, a disk tier that several share, or one server's slot files
    kind: Kind
    number: str = ""

    @classmethod
    def at(cls, owner: str, place: str) -> "Holder":
        """From its spelling in cache events and in Redis."""
        kind, _, number = place.partition(":")
        return cls(owner, cast(Kind, kind), number)

    @property
    def place(self) -> str:
        return f"{self.kind}:{self.number}" if self.number else self.kind

    @property
    def slot(self) -> int | None:
        return int(self.number) if self.kind == "slot" else None


Matches = dict[Holder, int]
"""How many of a prompt's leading blocks each holder has. Those with none are left out."""


@dataclass(frozen=True)
class RemoteMatches:
    """What the other replicas knew about a prompt when it arrived."""

    matches: Matches = field(default_factory=dict)
    version: int = -1
    """Our own changes after this one may be missing from `matches`."""
    damaged: Collection[Holder] = ()
    """Holders of which Redis has lost some blocks, or all."""


class Index:
    """The map within this process."""

    def __init__(self) -> None:
        self.owners: dict[str, dict[str, set[BlockHash]]] = {}

    def change(self, owner: str, event: CacheEvent) -> None:
        places = self.owners.setdefault(owner, {})
        event.apply(places.setdefault(event.place, set()))
        if not places[event.place]:
            del places[event.place]

    def set_blocks(self, holder: Holder, blocks: Chain) -> None:
        self.change(holder.owner, CacheEvent(holder.place, "hold", blocks))

    def forget(self, owner: str) -> None:
        self.owners.pop(owner, None)

    async def look_up(self, blocks: Chain, owners: Collection[str]) -> RemoteMatches:
        """The part of a match that may take a round trip, done once for each request."""
        return RemoteMatches()

    def match(self, blocks: Chain, owners: Collection[str], remote: RemoteMatches) -> Matches:
        """Takes time by the number of holders, and not by the number of blocks that they have."""
        return {
            Holder.at(owner, place): leading(blocks, held)
            for owner in (owners if blocks else ())
            for place, held in self.owners.get(owner, {}).items()
            if blocks[0] in held
        }


def leading(blocks: Chain, held: Collection[BlockHash]) -> int:
    """Whoever has a block has those before it too, so the end of the match can be bisected."""
    return bisect_left(blocks, True, key=lambda block: block not in held)


def common_blocks(first: Chain, second: Chain) -> int:
    return bisect_left(
        range(min(len(first), len(second))), True, key=lambda n: first[n] != second[n]
    )
