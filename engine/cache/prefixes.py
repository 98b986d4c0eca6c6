"""Finds the most of a prompt that is already computed, and puts it into a slot.

On a plain attention model any prefix will do. A *stateful* model, with window or recurrent
layers, can resume only at a slot's very end or at a checkpoint.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from engine.cache.pool import Pool, Slot
from engine.cache.stores.catalog import Entry
from engine.cache.tiers import Stored, Tiers, entries
from engine.llama.context import Context
from engine.protocol.blocks import BlockHash, chain
from engine.protocol.events import CacheEvent, Publish
from engine.protocol.tokens import Tokens


class RestoreError(Exception):
    """A stored entry would not load. It is forgotten, so a second attempt takes another way."""


@dataclass(frozen=True)
class Hit:
    """`shared` tokens from a slot, then stored blocks, then perhaps a checkpoint."""

    source: Slot | None = None
    shared: int = 0
    blocks: list[Stored] = field(default_factory=list)
    checkpoint: Entry | None = None
    known: int = 0  # how far the prompt was seen before; more than `length` if a checkpoint lacks

    @property
    def length(self) -> int:
        return self.blocks[-1].end if self.blocks else self.shared

    def cut(self, length: int) -> "Hit":
        starts = [self.shared, *(block.end for block in self.blocks)]
        blocks = [
            Stored(block.entry, min(block.end, length))
            for block, start in zip(self.blocks, starts, strict=False)
            if start < length
        ]
        return replace(self, shared=min(self.shared, length), blocks=blocks)


class PrefixCache:
    def __init__(
        self, context: Context, pool: Pool, tiers: Tiers, publish: Publish, *, is_stateful: bool
    ) -> None:
        self.pool = pool
        self.is_stateful = is_stateful
        self.evictions = 0
        self._context = context
        self._tiers = tiers
        self._publish = publish
        self._clock = itertools.count(1)

    def locate(self, root: BlockHash, tokens: Tokens) -> Hit:
        matches = self.pool.matches(root, tokens)
        # Among equals, prefer the slot that the prompt continues.
        source, shared = max(
            matches, key=lambda m: (m[1], _continues(*m), -len(m[0].tokens)), default=(None, 0)
        )
        blocks = entries(root, tokens)
        hit = Hit(source, shared, self._tiers.follow(blocks, shared))
        hit = replace(hit, known=hit.length)
        if not self.is_stateful:
            return hit
        ends = [(s, n) for s, n in matches if n == len(s.tokens) and not s.is_restoring]
        live, length = max(ends, key=lambda m: (m[1], _continues(*m)), default=(None, 0))
        if checkpoint := self._tiers.last_checkpoint(blocks, after=length, limit=hit.known):
            return replace(hit.cut(checkpoint.end), checkpoint=checkpoint)
        return Hit(live, length, known=hit.known)

    def acquire(self, root: BlockHash, hit: Hit) -> Slot:
        """A slot with the hit's shared tokens in it. There must be one that is not busy."""
        source = hit.source if hit.shared else None
        if source and _continues(source, hit.shared):
            slot = source
        else:
            slot = self._least_valued(spare=source)
        if source is slot:
            if hit.shared < len(slot.tokens):
                self.save_now(slot)
                self.pool.truncate(slot, hit.shared)
        else:
            self.evict(slot)
            if source:
                self._fork(source, slot, hit)
        slot.root, slot.is_busy, slot.is_pinned = root, True, False
        slot.is_restoring = bool(hit.blocks or hit.checkpoint)
        return slot

    def restore(self, slot: Slot, hit: Hit, tokens: Tokens, reused: Counter[str]) -> Iterator[None]:
        """Load the rest of the hit, yielding after each block. Adds to `reused` by tier."""
        state = self._read(hit.checkpoint)[1] if hit.checkpoint else None
        if hit.checkpoint and state and hit.shared and hit.blocks:
            # Window cells shared with the source are never recycled, so give them up at once.
            self._require(hit.checkpoint, self._context.load_state(slot.id, state))
        for entry, end in hit.blocks:
            tier, blob = self._read(entry)
            start = len(slot.tokens)
            self._require(entry, self._context.append_block(slot.id, blob, start, end))
            self.pool.extend(slot, tokens[start:end])
            reused[tier] += end - start
            yield
        if hit.checkpoint and state:
            self._require(hit.checkpoint, self._context.load_state(slot.id, state))
            self._tiers.touch([hit.checkpoint], hit.length)
        slot.is_restoring = False

    def release(self, slot: Slot) -> None:
        """The slot keeps its tokens, for any request to reuse."""
        if slot.is_restoring and self.is_stateful:
            self.pool.clear(slot)
        slot.is_busy = slot.is_restoring = False
        slot.last_used = next(self._clock)
        self.announce(slot, slot.tokens)

    def pin(self, slot: Slot) -> None:
        """Have the slot evicted last. At most half of them are pinned, and no prompt twice."""
        pinned = sorted((s for s in self.pool.slots if s.is_pinned), key=lambda s: -s.last_used)
        for rank, other in enumerate(pinned, 2):
            is_copy = other.root == slot.root and np.array_equal(other.tokens, slot.tokens)
            other.is_pinned = not is_copy and rank <= len(self.pool.slots) // 2
        slot.is_pinned = True

    def announce(self, slot: Slot, tokens: Tokens) -> None:
        blocks = chain(slot.root, tokens) if slot.root else []
        self._publish(CacheEvent(f"slot:{slot.id}", "hold", blocks))

    def make_room(self, cells: int) -> bool:
        """Evict idle slots until that many cells are free. Returns whether they are."""
        while self.pool.capacity - self.pool.used_cells < cells:
            idle = [slot for slot in self.pool.slots if len(slot.tokens) and not slot.is_busy]
            if not idle:
                return False
            self.evict(min(idle, key=lambda slot: (slot.is_pinned, slot.last_used)))
        return True

    def evict(self, slot: Slot) -> None:
        if len(slot.tokens):
            self.save_now(slot)
            self.evictions += 1
        self.pool.clear(slot)
        self.announce(slot, slot.tokens)

    def save(self, slot: Slot) -> Iterator[None]:
        """Copy the slot to the tiers, yielding after each block. Abandon it if the slot changes."""
        if slot.root and not slot.is_saved and self._tiers.is_enabled:
            yield from self.save_blocks(slot, slot.tokens)
            if self.is_stateful:
                self.take_checkpoint(slot)
        slot.is_saved = True

    def save_now(self, slot: Slot) -> None:
        for _ in self.save(slot):
            pass

    def save_blocks(self, slot: Slot, tokens: Tokens) -> Iterator[None]:
        def export(entry: Entry) -> bytes:
            return self._context.export_block(slot.id, entry.start, entry.end)

        assert slot.root
        blocks = [entry for entry in entries(slot.root, tokens) if entry.content]
        return self._tiers.store(blocks, export, len(tokens))

    def take_checkpoint(self, slot: Slot) -> None:
        assert slot.root
        entry = replace(entries(slot.root, slot.tokens)[-1], is_checkpoint=True)
        for _ in self._tiers.store(
            [entry], lambda _: self._context.export_state(slot.id), entry.end
        ):
            pass

    def _fork(self, source: Slot, target: Slot, hit: Hit) -> None:
        self.pool.fork(source, target, hit.shared)
        if self.is_stateful and not hit.checkpoint:
            # A copy of its own lets each slot recycle its window cells.
            loaded = self._context.load_state(target.id, self._context.export_state(source.id))
            assert loaded, "every sequence has room for its own state"

    def _least_valued(self, spare: Slot | None) -> Slot:
        idle = (slot for slot in self.pool.slots if not slot.is_busy)
        return min(idle, key=lambda s: (len(s.tokens) > 0, s.is_pinned, s is spare, s.last_used))

    def _read(self, entry: Entry) -> tuple[str, bytes | memoryview]:
        found = self._tiers.read(entry)
        self._require(entry, found is not None)
        assert found
        return found

    def _require(self, entry: Entry, loaded: bool) -> None:
        if not loaded:
            self._tiers.discard(entry)
            raise RestoreError


def _continues(slot: Slot, common: int) -> bool:
    """Whether a prompt with that much in common can take the slot over and lose nothing."""
    return common == len(slot.tokens) and not slot.is_busy and not slot.is_pinned
