"""Decides what is copied from the pool to the tiers, a few blocks in each step.

What leaves the pool is saved tail first, as its room is needed. What a request has finished is
*written behind*, head first, so that it survives a crash.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from engine.cache.operations import Save
from engine.cache.pool import Pool, Slot
from engine.cache.stores.catalog import Claim, Entry
from engine.cache.stores.store import BlockStore
from engine.cache.tiers import Tiers, entries
from engine.protocol.blocks import BLOCK_TOKENS, BlockHash
from engine.protocol.tokens import Tokens

STEP_BLOCKS = 4  # a GPU gives these up in about 30 ms, and its prefill chunks take 50
MOST_LOOKED_UP = 64  # blocks of one slot in one step
WRITE_BEHIND_SECONDS = 1.0  # a quiet spell may come first, or an agent's next turn
POLL_SECONDS = 0.002


@dataclass
class _Unsaved:
    """The start of a slot, as a request left it."""

    length: int
    since: float | None = None
    lacking: list[Entry] | None = None


class Saver:
    def __init__(self, pool: Pool, tiers: Tiers, *, is_stateful: bool) -> None:
        self.allowance = STEP_BLOCKS
        """How many more entries this step may copy."""
        self.relied_on: set[BlockHash] = set()
        """Leaving in this step, and not counted since RAM has a copy. That copy must stay."""
        self._pool = pool
        self._tiers = tiers
        self._is_stateful = is_stateful
        self._unsaved: dict[Slot, _Unsaved] = {}

    def start_step(self) -> None:
        self.allowance, self.relied_on = STEP_BLOCKS, set()

    def note_finished(self, slot: Slot) -> None:
        if len(slot.tokens) and self._tiers.stores:
            since = self._unsaved[slot].since if slot in self._unsaved else None
            self._unsaved[slot] = _Unsaved(len(slot.tokens), since)

    def note_continued(self, slot: Slot) -> None:
        """Its blocks can be written while it runs, but its state is about to change."""
        if slot in self._unsaved and self._tiers.lasting and self._has_state(slot):
            self._save(slot, [_checkpoint(slot)], is_spare=True)

    def note_trimmed(self, slot: Slot) -> None:
        if not len(slot.tokens):
            self._unsaved.pop(slot, None)
        elif unsaved := self._unsaved.get(slot):
            self._unsaved[slot] = _Unsaved(min(unsaved.length, len(slot.tokens)), unsaved.since)

    def take_checkpoint(self, slot: Slot) -> Entry:
        checkpoint = _checkpoint(slot)
        for store in self._tiers.lasting:
            store.touch([checkpoint.key], len(slot.tokens))
        self._save(slot, [checkpoint])
        return checkpoint

    def save_blocks(self, slot: Slot, start: int, end: int) -> None:
        """For a slot that will be cleared when its job ends."""
        self._save(slot, _blocks(slot, slot.tokens[:end])[start // BLOCK_TOKENS :])

    def save_tail(self, slot: Slot, keep: int, *, at_once: bool) -> int:
        """Save what follows `keep`, as far as this step may. Returns how much must still stay."""
        if not self._tiers.stores or keep >= len(slot.tokens):
            return keep
        tail = _blocks(slot, slot.tokens)[keep // BLOCK_TOKENS :]
        tail += [_checkpoint(slot)] if self._has_state(slot) else []
        if not at_once and len(tail) > MOST_LOOKED_UP:
            tail = tail[-MOST_LOOKED_UP:]
            keep = tail[0].start
        shared = self._pool.shared_length(slot)
        leaving = [entry for entry in tail if entry.end > shared or entry.is_checkpoint]
        staying = tail[: len(tail) - len(leaving)] if slot in self._unsaved else []
        lacking = self._tiers.lacking(staying, self._tiers.lasting)
        lacking += self._tiers.lacking(leaving, self._tiers.stores)
        if not at_once and len(lacking) > self.allowance:
            first_to_stay = lacking[-self.allowance - 1]
            keep = first_to_stay.end
            if keep == len(slot.tokens) and not self.allowance:
                return keep
        self.allowance = max(0, self.allowance - len(lacking))
        leaving = [entry for entry in leaving if entry.end > keep or entry.is_checkpoint]
        self.relied_on.update(entry.key for entry in leaving if entry not in lacking)
        self._save(slot, leaving[::-1], is_tail_first=True)
        staying = [entry for entry in staying if entry.end > keep and entry in lacking]
        self._save(slot, staying[::-1], is_spare=True, is_tail_first=True)
        return keep

    def write_behind(self, now: float, batch_tokens: int) -> None:
        """A step may save as much more as it computes, or prompts would outrun the saving."""
        if not (self._unsaved and self._tiers.lasting):
            return
        allowance = self.allowance + batch_tokens // BLOCK_TOKENS
        for slot, unsaved in list(self._unsaved.items()):
            unsaved.since = now if unsaved.since is None else unsaved.since
            is_due = now - unsaved.since >= WRITE_BEHIND_SECONDS
            if is_due and allowance and not self._tiers.is_behind():
                allowance -= self._write(slot, allowance, self._tiers.lasting)

    def write_all(self) -> Iterator[None]:
        """With no job running. Carry out the pool's operations at each yield, or stop there."""
        for slot in list(self._unsaved):
            while slot in self._unsaved:
                if self._tiers.is_behind():
                    self._catch_up()
                else:
                    self._write(slot, 1, list(self._tiers.stores))
                yield
        while self._catch_up():
            yield

    def _catch_up(self) -> bool:
        return any(store.catch_up(POLL_SECONDS) for store in self._tiers.stores)

    def _write(self, slot: Slot, most: int, stores: list[BlockStore]) -> int:
        unsaved = self._unsaved[slot]
        if unsaved.lacking is None:
            blocks = _blocks(slot, slot.tokens[: unsaved.length])
            for store in self._tiers.lasting:
                store.touch([block.key for block in blocks], unsaved.length)
            unsaved.lacking = self._tiers.lacking(blocks, stores)
        chosen, unsaved.lacking = unsaved.lacking[:most], unsaved.lacking[most:]
        if len(chosen) < most:
            chosen += [_checkpoint(slot)] if self._has_state(slot) and not slot.is_busy else []
            del self._unsaved[slot]
        self._save(slot, chosen, is_spare=True)
        return len(chosen)

    def _has_state(self, slot: Slot) -> bool:
        return self._is_stateful and not slot.is_restoring

    def _save(self, slot: Slot, chosen: list[Entry], **grounds: bool) -> None:
        if chosen:
            claim = Claim(len(slot.tokens), **grounds)
            self._pool.operations.append(Save(slot.id, slot.tokens, chosen, claim))


def _blocks(slot: Slot, tokens: Tokens) -> list[Entry]:
    return [block for block in entries(slot.root, tokens) if block.content] if slot.root else []


def _checkpoint(slot: Slot) -> Entry:
    assert slot.root
    return replace(entries(slot.root, slot.tokens)[-1], is_checkpoint=True)
