"""Finds the most of a prompt that is already computed, and puts it into a slot.

On a plain attention model any prefix will do. A *stateful* model, with window or recurrent
layers, can resume only at a slot's very end or at a checkpoint.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from engine.cache.checkpoints import CheckpointRanking
from engine.cache.operations import CopyState, Operation, Restore, Save
from engine.cache.pool import Pool, Slot
from engine.cache.saving import STEP_BLOCKS, Saver
from engine.cache.stores.catalog import Entry
from engine.cache.tiers import Stored, Tiers, entries
from engine.protocol.blocks import BLOCK_TOKENS, BlockHash, chain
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

    @property
    def stored(self) -> list[Entry]:
        return [*(block.entry for block in self.blocks), *filter(None, [self.checkpoint])]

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

    moves_blocks = True
    """Otherwise a slot leaves the pool, and comes back, all at once."""

    def __init__(self, pool: Pool, tiers: Tiers, publish: Publish, *, is_stateful: bool) -> None:
        self.pool = pool
        self.is_stateful = is_stateful
        self.evictions = 0
        self.keeps_slots = True
        """Otherwise each is cleared after its job, so RAM's copy of a block is never spare."""
        self.saver = Saver(pool, tiers, is_stateful=is_stateful)
        ram = tiers.ram if is_stateful and self.moves_blocks else None
        self._ranking = CheckpointRanking(ram) if ram else None
        self._tiers = tiers
        self._publish = publish
        self._restoring: dict[Slot, Hit] = {}
        """What each slot has still to load. RAM keeps it until then."""
        self._vacating: tuple[Slot, int, Hit] | None = None
        """A slot that is being cut down to a length, over several steps, for this hit."""
        self._fetched: list[Entry] = []

    @property
    def is_saving(self) -> bool:
        """Until that is done, `locate` would miss what is on its way to the tiers."""
        saves = (one for one in self.pool.operations if isinstance(one, Save))
        return bool(self._vacating) or any(not save.claim.is_spare for save in saves)

    @property
    def is_taking_checkpoint(self) -> bool:
        """Prompts may have waited for that position, so the slot should stay there for a step."""
        claims = (one.claim for one in self.pool.operations if isinstance(one, Save))
        return any(not (claim.is_spare or claim.is_tail_first) for claim in claims)

    def end_step(self, now: float, batch_tokens: int) -> list[Operation]:
        """Spend the rest of the step's allowance. Returns all that is to be carried out."""
        hits = list(self._restoring.values())
        if self._vacating:
            slot, keep, hit = self._vacating
            hits.append(hit)
            if self._trim(slot, keep):
                self._vacating = None
        self.saver.write_behind(now, batch_tokens)
        if self.pool.operations:
            awaited = {entry.key for hit in hits for entry in hit.stored}
            self._tiers.pin(awaited - {e.key for e in self._fetched} | self.saver.relied_on)
        self.saver.start_step()
        return self.pool.take_operations()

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

    def prepare(self, hit: Hit) -> bool:
        """Whether `acquire` has little to save. If not, ask again once `is_saving` is over."""
        slot, keep = self._target(hit)
        if not (self.moves_blocks and self._tiers.stores) or keep == len(slot.tokens):
            return True
        if self._trim(slot, keep):
            return True
        self._vacating = slot, keep, hit
        return False

    def acquire(self, root: BlockHash, hit: Hit) -> Slot:
        """A slot with the hit's shared tokens in it. There must be one that is not busy."""
        slot, keep = self._target(hit)
        if hit.stored:
            self._tiers.touch(hit.stored, hit.length)
            self._restoring[slot] = hit
        if not keep:
            self.evict(slot)
            if hit.source and hit.shared:
                self._fork(hit.source, slot, hit)
        elif keep < len(slot.tokens):
            self._trim(slot, keep, at_once=True)
        else:
            self.saver.note_continued(slot)
        if self._ranking:
            self._ranking.note_started(slot, hit.checkpoint, hit.known, is_continued=keep > 0)
        self.pool.occupy(slot, root, is_restoring=bool(hit.stored))
        return slot

    def plan_restores(self, slots: Sequence[Slot]) -> list[Restore]:
        """For the first few of these slots: as many of their blocks as there is room for now.

        When the pool and RAM are both full, blocks change places, a few in each step.
        """
        restores: list[Restore] = []
        promised = 0
        for slot in slots:
            hit, start = self._restoring[slot], len(slot.tokens)
            blocks = hit.blocks
            if (wanted := max(0, hit.length - start)) > self.pool.free_cells - promised:
                if restores:
                    break
                blocks = self._make_room_for_some(blocks, start)
                if not blocks:
                    break
                wanted = blocks[-1].end - start
            is_whole = len(blocks) == len(hit.blocks)
            restores.append(Restore(slot.id, start, blocks, hit.checkpoint, is_whole))
            promised += wanted
        return restores

    def note_restored(self, slot: Slot, blocks: int, *, is_complete: bool) -> None:
        hit = self._restoring[slot]
        loaded = [entry for entry, end in hit.blocks[:blocks] if end == entry.end]
        self._restoring[slot] = replace(hit, blocks=hit.blocks[blocks:])
        if is_complete:
            loaded += filter(None, [hit.checkpoint])
            self._stop_restoring(slot)
            self.pool.mark_restored(slot)
        if self.moves_blocks and self.keeps_slots:
            self._tiers.mark_spare(loaded)

    def release(self, slot: Slot) -> None:
        """The slot keeps its tokens, for any request to reuse."""
        if slot in self._restoring:
            self._stop_restoring(slot)
            if not self.moves_blocks:
                self.pool.clear(slot)
        self.pool.release(slot)
        self.saver.note_trimmed(slot)
        self.saver.note_finished(slot)
        if self._ranking:
            self._ranking.refresh_openings(slot)
        self.announce(slot, slot.tokens)

    def announce(self, slot: Slot, tokens: Tokens) -> None:
        blocks = chain(slot.root, tokens) if slot.root else []
        self._publish(CacheEvent(f"slot:{slot.id}", "hold", blocks))

    def take_checkpoint(self, slot: Slot) -> None:
        checkpoint = self.saver.take_checkpoint(slot)
        if self._ranking:
            self._ranking.note_taken(slot, checkpoint)

    def could_hold(self, cells: int) -> bool:
        """Whether that many more cells fit beside the busy slots."""
        if cells <= self.pool.free_cells:
            return True
        busy = [slot for slot in self.pool.slots if slot.is_busy]
        return cells <= self.pool.capacity - self.pool.cells(busy)

    def make_room(self, cells: int) -> bool:
        """Evict from idle slots, as far as this step may. Returns whether the cells are free."""
        while (missing := cells - self.pool.free_cells) > 0:
            idle = [slot for slot in self.pool.slots if len(slot.tokens) and not slot.is_busy]
            if not idle:
                return False
            slot = min(idle, key=lambda slot: (slot.is_pinned, slot.last_used))
            keep = (len(slot.tokens) - missing) // BLOCK_TOKENS * BLOCK_TOKENS
            if keep <= 0 or not (self.moves_blocks and self._tiers.stores):
                keep = 0
            if not self._trim(slot, keep, is_urgent=cells <= BLOCK_TOKENS):
                return cells <= self.pool.free_cells
        return True

    def evict(self, slot: Slot) -> None:
        """All at once."""
        if len(slot.tokens):
            self._trim(slot, 0, at_once=True)
        elif slot.root:
            self.pool.clear(slot)

    def _target(self, hit: Hit) -> tuple[Slot, int]:
        """The slot that a hit goes into, and how many of its tokens stay."""
        source = hit.source if hit.shared else None
        is_continued = source is not None and _continues(source, hit.shared)
        slot = source if source and is_continued else self._least_valued(spare=source)
        return slot, hit.shared if slot is source else 0

    def _trim(
        self, slot: Slot, keep: int, *, at_once: bool = False, is_urgent: bool = False
    ) -> bool:
        """Save and drop what follows `keep`, as far as this step may. Returns whether it is all."""
        at_once = at_once or not self.moves_blocks
        if keep >= len(slot.tokens):
            return True
        if not (at_once or is_urgent) and self._tiers.is_behind():
            return False
        length = self.saver.save_tail(slot, keep, at_once=at_once)
        if length == len(slot.tokens):
            return False
        if self._ranking:
            self._ranking.note_leaving(slot)
        if length:
            self.pool.trim(slot, length)
        else:
            self.pool.clear(slot)
            self.evictions += 1
        self.saver.note_trimmed(slot)
        self.announce(slot, slot.tokens)
        return length <= keep

    def _make_room_for_some(self, blocks: list[Stored], start: int) -> list[Stored]:
        if not self.moves_blocks:
            return blocks if self.make_room(blocks[-1].end - start) else []
        self._fetched = [entry for entry, end in blocks[:STEP_BLOCKS] if end == entry.end]
        self._tiers.fetch(self._fetched)
        self.make_room(blocks[-1].end - start)
        return [block for block in blocks if block.end - start <= self.pool.free_cells]

    def _stop_restoring(self, slot: Slot) -> None:
        del self._restoring[slot]
        if not self._restoring:
            self._fetched = []
            self._tiers.fetch([])

    def _fork(self, source: Slot, target: Slot, hit: Hit) -> None:
        self.pool.fork(source, target, hit.shared)
        if self.is_stateful:
            # A copy of its own lets each slot recycle its window cells.
            self.pool.operations.append(CopyState(source.id, target.id, bool(hit.checkpoint)))

    def _least_valued(self, spare: Slot | None) -> Slot:
        idle = (slot for slot in self.pool.slots if not slot.is_busy)
        return min(idle, key=lambda s: (len(s.tokens) > 0, s.is_pinned, s is spare, s.last_used))


def _continues(slot: Slot, common: int) -> bool:
    """Whether a prompt with that much in common can take the slot over and lose nothing."""
    return common == len(slot.tokens) and not slot.is_busy and not slot.is_pinned
