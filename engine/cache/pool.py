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
    pin: str = ""  # the name of the warmed prompt that it holds
    last_used: int = 0

    @property
    def is_pinned(self) -> bool:
        return bool(self.pin)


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

    @property
    def free_cells(self) -> int:
        return self.capacity - self.used_cells

    def shared_length(self, slot: Slot) -> int:
        """How much of the slot would stay in the pool without it."""
        return int(self._shared[slot.id].max())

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
        slot.root, slot.is_busy, slot.pin, slot.is_restoring = root, True, "", is_restoring

    def release(self, slot: Slot) -> None:
        slot.is_busy = False
        slot.last_used = next(self._clock)

    def mark_restored(self, slot: Slot) -> None:
        slot.is_restoring = False

    def pin(self, slot: Slot, name: str) -> None:
        """Have the slot evicted last. At most half of them are pinned, and no prompt twice."""
        pinned = sorted((s for s in self.slots if s.is_pinned), key=lambda s: -s.last_used)
        for other in pinned:
            is_same = other.pin == name or np.array_equal(other.tokens, slot.tokens)
            if is_same and other.root == slot.root:
                other.pin = ""
        for other in [s for s in pinned if s.is_pinned][max(0, len(self.slots) // 2 - 1) :]:
            other.pin = ""
        slot.pin = name

    def extend(self, slot: Slot, tokens: Tokens) -> None:
        """Record tokens that were just computed or restored into the slot."""
        slot.tokens = np.concatenate([slot.tokens, tokens])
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

    def trim(self, slot: Slot, length: int) -> None:
        """Give up the end of an idle slot. A stateful model then needs a checkpoint to use it."""
        slot.is_restoring |= length < len(slot.tokens)
        self.truncate(slot, length)

    def clear(self, slot: Slot) -> None:
        if not len(slot.tokens):  # a failed batch or load may have left cells off the books
            self.operations.append(Truncate(slot.id, 0))
        self.truncate(slot, 0)
        slot.root, slot.pin, slot.is_restoring = None, "", False

    def _set_shared(self, slot: Slot, lengths: np.ndarray) -> None:
        lengths[slot.id] = 0
        self._shared[slot.id] = self._shared[:, slot.id] = lengths
