"""Changes to the KV pool, as plain records. The pool notes them, and `KvMover` makes them."""

from typing import NamedTuple

from engine.cache.stores.catalog import Claim, Entry
from engine.cache.tiers import Stored
from engine.protocol.tokens import Tokens


class Share(NamedTuple):
    source: int
    target: int
    length: int


class CopyState(NamedTuple):
    """Of the window and recurrent layers."""

    source: int
    target: int
    is_placeholder: bool = False
    """A checkpoint will replace it, so it is needed only to stop sharing window cells."""


class Truncate(NamedTuple):
    slot: int
    length: int


class Save(NamedTuple):
    """Copy some entries of a slot that begins with `tokens` to the tiers.

    A checkpoint among them is at the slot's end.
    """

    slot: int
    tokens: Tokens
    entries: list[Entry]
    claim: Claim


Operation = Share | CopyState | Truncate | Save


class Restore(NamedTuple):
    """Add stored blocks to a slot that ends at `start`, and then load the checkpoint."""

    slot: int
    start: int
    blocks: list[Stored]
    checkpoint: Entry | None
    is_whole: bool = True
    """Otherwise the pool has no room yet for the later blocks, and the checkpoint must wait."""


class Restored(NamedTuple):
    tiers: list[str]
    """Where each block came from. There are fewer than were asked for if the time ran out."""
    is_complete: bool = False
    has_failed: bool = False
    """An entry would not load. It is forgotten, so a second attempt takes another way."""
