"""The slots of one KV pool: which tokens each holds, and which cells they share."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from engine.cache.operations import Operation, Share, Truncate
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
    """Nothing else changes a slot. Once `operations` are carried out, llama.cpp agrees."""

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots = [Slot(number) for number in range(slots)]
        self.capacity = capacity
        self.operations: list[Operation] = []
        self._clock = itertools.count(1)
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

    def take_operations(self) -> list[Operation]:
        operations, self.operations = self.operations, []
        return operations

    def occupy(self, slot: Slot, root: BlockHash, *, is_restoring: bool) -> None:
        slot.root, slot.is_busy, slot.is_pinned, slot.is_restoring = root, True, False, is_restoring

    def release(self, slot: Slot) -> None:
        slot.is_busy = slot.is_restoring = False
        slot.last_used = next(self._clock)

    def mark_restored(self, slot: Slot) -> None:
        slot.is_restoring = False

    def mark_saved(self, slot: Slot) -> None:
        slot.is_saved = True

    def pin(self, slot: Slot) -> None:
        """Have the slot evicted last. At most half of them are pinned, and no prompt twice."""
        pinned = sorted((s for s in self.slots if s.is_pinned), key=lambda s: -s.last_used)
        for rank, other in enumerate(pinned, 2):
            is_copy = other.root == slot.root and np.array_equal(other.tokens, slot.tokens)
            other.is_pinned = not is_copy and rank <= len(self.slots) // 2
        slot.is_pinned = True

    def extend(self, slot: Slot, tokens: Tokens) -> None:
        """Record tokens that were just computed or restored into the slot."""
        slot.tokens = np.concatenate([slot.tokens, tokens])
        slot.is_saved = False
        self.used_cells += len(tokens)

    def fork(self, source: Slot, target: Slot, length: int) -> None:
        """Start the empty `target` with the first cells of `source`."""
        self.operations.append(Share(source.id, target.id, length))
        target.tokens = source.tokens[:length]
        shared = np.minimum(self._shared[source.id], length)
        shared[source.id] = length
        self._set_shared(target, shared)

    def truncate(self, slot: Slot, length: int) -> None:
        if length >= len(slot.tokens):
            return
        self.operations.append(Truncate(slot.id, length))
        shared = self._shared[slot.id]
        self.used_cells -= len(slot.tokens) - max(length, int(shared.max()))
        slot.tokens = slot.tokens[:length]
        self._set_shared(slot, np.minimum(shared, length))

    def clear(self, slot: Slot) -> None:
        if not len(slot.tokens):  # a failed batch or load may have left cells off the books
            self.operations.append(Truncate(slot.id, 0))
        self.truncate(slot, 0)
        slot.root, slot.is_saved, slot.is_pinned, slot.is_restoring = None, True, False, False

    def _set_shared(self, slot: Slot, lengths: np.ndarray) -> None:
        lengths[slot.id] = 0
        self._shared[slot.id] = self._shared[:, slot.id] = lengths
