"""Finds the most of a prompt that is already computed, and puts it into a slot.

On a plain attention model any prefix will do. A *stateful* model, with window or recurrent
layers, can resume only at a slot's very end or at a checkpoint.
"""

from dataclasses import dataclass, field, replace

from engine.cache.operations import CopyState, Save
from engine.cache.pool import Pool, Slot
from engine.cache.stores.catalog import Entry
from engine.cache.tiers import Stored, Tiers, entries
from engine.protocol.blocks import BlockHash, chain
from engine.protocol.events import CacheEvent, Publish
from engine.protocol.tokens import Tokens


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
    """Decides, and moves no KV itself. What it decides joins the pool's `operations`."""

    def __init__(self, pool: Pool, tiers: Tiers, publish: Publish, *, is_stateful: bool) -> None:
        self.pool = pool
        self.is_stateful = is_stateful
        self.evictions = 0
        self._tiers = tiers
        self._publish = publish

    @property
    def is_saving(self) -> bool:
        """Until that is done, `locate` would miss what is on its way to the tiers."""
        return any(isinstance(operation, Save) for operation in self.pool.operations)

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
        return self._resume(hit, Hit(live, length, known=hit.known), blocks, tokens)

    def _resume(self, hit: Hit, live: Hit, blocks: list[Entry], tokens: Tokens) -> Hit:
        """As much of `hit` as a checkpoint allows, if that is more than a slot that ends there."""
        if checkpoint := self._tiers.last_checkpoint(blocks, after=live.length, limit=hit.length):
            return replace(hit.cut(checkpoint.end), checkpoint=checkpoint)
        return live

    def acquire(self, root: BlockHash, hit: Hit) -> Slot:
        """A slot with the hit's shared tokens in it. There must be one that is not busy."""
        # First of all, or the saves that make room for the hit would push it out of the tiers.
        if stored := [*(block.entry for block in hit.blocks), *filter(None, [hit.checkpoint])]:
            self._tiers.touch(stored, hit.length)
        source = hit.source if hit.shared else None
        if source and _continues(source, hit.shared):
            slot = source
        else:
            slot = self._least_valued(spare=source)
        if source is not slot:
            self.evict(slot)
            if source:
                self._fork(source, slot, hit)
        elif hit.shared < len(slot.tokens):
            self._save(slot)
            self.pool.truncate(slot, hit.shared)
        self.pool.occupy(slot, root, is_restoring=bool(hit.blocks or hit.checkpoint))
        return slot

    def release(self, slot: Slot) -> None:
        """The slot keeps its tokens, for any request to reuse."""
        if slot.is_restoring and self.is_stateful:
            self.pool.clear(slot)
        self.pool.release(slot)
        self.announce(slot, slot.tokens)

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
            self._save(slot)
            self.evictions += 1
        self.pool.clear(slot)
        self.announce(slot, slot.tokens)

    def take_checkpoint(self, slot: Slot) -> None:
        assert slot.root
        save = Save(slot.id, slot.root, slot.tokens, blocks=False, checkpoint=True)
        self.pool.operations.append(save)

    def unsaved(self, slot: Slot) -> Save | None:
        if slot.root and not slot.is_saved and self._tiers.stores:
            return Save(slot.id, slot.root, slot.tokens, blocks=True, checkpoint=self.is_stateful)
        return None

    def _save(self, slot: Slot) -> None:
        if save := self.unsaved(slot):
            self.pool.operations.append(save)
        self.pool.mark_saved(slot)

    def _fork(self, source: Slot, target: Slot, hit: Hit) -> None:
        self.pool.fork(source, target, hit.shared)
        if self.is_stateful and not hit.checkpoint:
            # A copy of its own lets each slot recycle its window cells.
            self.pool.operations.append(CopyState(source.id, target.id))

    def _least_valued(self, spare: Slot | None) -> Slot:
        idle = (slot for slot in self.pool.slots if not slot.is_busy)
        return min(idle, key=lambda s: (len(s.tokens) > 0, s.is_pinned, s is spare, s.last_used))


def _continues(slot: Slot, common: int) -> bool:
    """Whether a prompt with that much in common can take the slot over and lose nothing."""
    return common == len(slot.tokens) and not slot.is_busy and not slot.is_pinned
