"""The slots of one KV pool: which tokens each holds, and which cells they share."""

from dataclasses import dataclass, field

import numpy as np

from engine.llama.context import Context
from engine.protocol.blocks import BlockHash
from engine.protocol.tokens import NO_TOKENS, Tokens, common_prefix


@dataclass(eq=False)
class Slot:
    id: int
    root: BlockHash | None = None
    tokens: Tokens = field(default_factory=lambda: NO_TOKENS)  # replaced, never changed in place
    is_busy: bool = False
    is_restoring: bool = False  # its window and recurrent layers are not yet at its end
    is_saved: bool = True
    is_pinned: bool = False
    last_used: int = 0


class Pool:
    """Every change to a slot goes through here, so that these books match llama.cpp's."""

    def __init__(self, context: Context, slots: int, capacity: int) -> None:
        self.slots = [Slot(number) for number in range(slots)]
        self.capacity = capacity
        self._context = context
        # Cells are only ever shared as prefixes, so one length for each pair of slots says it all.
        self._shared = np.zeros((slots, slots), np.int64)
        self.used_cells = 0

    def cells(self, slots: list[Slot]) -> int:
        """How many distinct cells these slots hold."""
        ids = [slot.id for slot in slots]
        counted_before = np.tril(self._shared[np.ix_(ids, ids)], -1).max(axis=1, initial=0)
        return sum(len(slot.tokens) for slot in slots) - int(counted_before.sum())

    def shared_with(self, slot: Slot, others: list[Slot]) -> int:
        if slot in others:
            return len(slot.tokens)
        return int(self._shared[slot.id, [other.id for other in others]].max(initial=0))

    def matches(self, root: BlockHash, tokens: Tokens) -> list[tuple[Slot, int]]:
        """Each slot of the same root, with the length of its common prefix with `tokens`."""
        return [(s, common_prefix(s.tokens, tokens)) for s in self.slots if s.root == root]

    def extend(self, slot: Slot, tokens: Tokens) -> None:
        """Record tokens that were just computed or restored into the slot."""
        slot.tokens = np.concatenate([slot.tokens, tokens])
        slot.is_saved = False
        self.used_cells += len(tokens)

    def fork(self, source: Slot, target: Slot, length: int) -> None:
        """Start the empty `target` with the first cells of `source`."""
        self._context.share(source.id, target.id, length)
        target.tokens = source.tokens[:length]
        shared = np.minimum(self._shared[source.id], length)
        shared[source.id] = length
        self._set_shared(target, shared)

    def truncate(self, slot: Slot, length: int) -> None:
        if length >= len(slot.tokens):
            return
        if length:
            self._context.truncate(slot.id, length)
        else:
            self._context.clear(slot.id)
        shared = self._shared[slot.id]
        self.used_cells -= len(slot.tokens) - max(length, int(shared.max()))
        slot.tokens = slot.tokens[:length]
        self._set_shared(slot, np.minimum(shared, length))

    def clear(self, slot: Slot) -> None:
        self.truncate(slot, 0)
        self._context.clear(slot.id)  # a failed batch or load may have left cells off the books
        slot.root, slot.is_saved, slot.is_pinned, slot.is_restoring = None, True, False, False

    def _set_shared(self, slot: Slot, lengths: np.ndarray) -> None:
        lengths[slot.id] = 0
        self._shared[slot.id] = self._shared[:, slot.id] = lengths
