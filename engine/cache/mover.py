"""Moves KV between llama.cpp's pool and the tiers, and within the pool."""

import time
from collections.abc import Iterator
from dataclasses import replace

from engine.cache.operations import CopyState, Operation, Restore, Restored, Save, Share, Truncate
from engine.cache.stores.catalog import Entry
from engine.cache.tiers import Tiers, entries
from engine.llama.context import Context


class UnloadableError(Exception):
    pass


class KvMover:
    def __init__(self, context: Context, tiers: Tiers) -> None:
        self._context = context
        self._tiers = tiers
        self._checkpoints: dict[int, bytes | memoryview] = {}
        """Of the slots that are being restored. Read before the blocks, and loaded after them."""

    def apply(self, operation: Operation) -> None:
        context = self._context
        match operation:
            case Share(source, target, length):
                context.share(source, target, length)
            case CopyState(source, target):
                loaded = context.load_state(target, context.export_state(source))
                assert loaded, "every sequence has room for its own state"
            case Truncate(slot, 0):
                context.clear(slot)
                self._checkpoints.pop(slot, None)
            case Truncate(slot, length):
                context.truncate(slot, length)
            case Save():
                for _ in self.save(operation):
                    pass

    def save(self, save: Save) -> Iterator[None]:
        """Yields after each block, and may be abandoned there."""

        def export(entry: Entry) -> bytes:
            if entry.is_checkpoint:
                return self._context.export_state(save.slot)
            return self._export_block(save.slot, entry)

        blocks = entries(save.root, save.tokens)
        if save.blocks:
            yield from self._tiers.store([b for b in blocks if b.content], export, len(save.tokens))
        if save.checkpoint:
            checkpoint = replace(blocks[-1], is_checkpoint=True)
            yield from self._tiers.store([checkpoint], export, len(save.tokens))

    def restore(self, restore: Restore, deadline: float) -> Restored:
        slot, start, blocks, checkpoint = restore
        tiers: list[str] = []
        try:
            if checkpoint and slot not in self._checkpoints:
                state = self._checkpoints[slot] = self._read(checkpoint)[1]
                if start and blocks:  # window cells that are shared are never recycled
                    self._require(checkpoint, self._context.load_state(slot, state))
            for entry, end in blocks:
                if time.perf_counter() > deadline:
                    return Restored(tiers)
                tier, blob = self._read(entry)
                self._require(entry, self._context.append_block(slot, blob, start, end))
                tiers.append(tier)
                start = end
            if checkpoint:
                state = self._checkpoints.pop(slot)
                self._require(checkpoint, self._context.load_state(slot, state))
        except UnloadableError:
            return Restored(tiers, has_failed=True)
        return Restored(tiers, is_complete=True)

    def _export_block(self, slot: int, block: Entry) -> bytes:
        return self._context.export_block(slot, block.start, block.end)

    def _read(self, entry: Entry) -> tuple[str, bytes | memoryview]:
        found = self._tiers.read(entry)
        self._require(entry, found is not None)
        assert found
        return found

    def _require(self, entry: Entry, loaded: bool) -> None:
        if not loaded:
            self._tiers.discard(entry)
            raise UnloadableError
