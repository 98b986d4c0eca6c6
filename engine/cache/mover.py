"""Moves KV between llama.cpp's pool and the tiers, and within the pool."""

import time

from engine.cache import segments
from engine.cache.operations import CopyState, Operation, Restore, Restored, Save, Share, Truncate
from engine.cache.stores.catalog import Entry
from engine.cache.tiers import Tiers
from engine.llama.context import Context


class UnloadableError(Exception):
    pass


class KvMover:
    def __init__(self, context: Context, tiers: Tiers) -> None:
        self._context = context
        self._tiers = tiers
        self._checkpoints: dict[int, tuple[Entry, bytes | memoryview]] = {}
        """Of the slots that are being restored. Read before the blocks, and loaded after them."""

    def apply(self, operation: Operation) -> None:
        context = self._context
        match operation:
            case Share(source, target, length):
                context.share(source, target, length)
            case CopyState(is_placeholder=True) if not context.has_window:
                pass
            case CopyState(source, target):
                loaded = context.load_state(target, context.export_state(source))
                assert loaded, "every sequence has room for its own state"
            case Truncate(slot, 0):
                context.clear(slot)
                self._checkpoints.pop(slot, None)
            case Truncate(slot, length):
                context.truncate(slot, length)
            case Save():
                self._save(operation)

    def restore(self, restore: Restore, deadline: float) -> Restored:
        slot, start, blocks, checkpoint, is_whole = restore
        tiers: list[str] = []
        try:
            if checkpoint and self._checkpoints.get(slot, (None,))[0] is not checkpoint:
                state = self._read(checkpoint)[1]
                self._checkpoints[slot] = checkpoint, state
                if start and blocks:  # window cells that are shared are never recycled
                    self._require(checkpoint, self._context.load_state(slot, state))
            for entry, end in blocks:
                if time.perf_counter() > deadline:
                    return Restored(tiers)
                tier, blob = self._read(entry)
                self._require(entry, self._append_block(slot, blob, start, end))
                tiers.append(tier)
                start = end
            if checkpoint and is_whole:
                _, state = self._checkpoints.pop(slot)
                self._require(checkpoint, self._context.load_state(slot, state))
        except UnloadableError:
            return Restored(tiers, has_failed=True)
        return Restored(tiers, is_complete=is_whole)

    def _save(self, save: Save) -> None:
        def export(entry: Entry) -> bytes:
            if entry.is_checkpoint:
                return self._tiers.in_memory(entry) or self._context.export_state(save.slot)
            return self._tiers.in_memory(entry) or self._export_block(save.slot, entry)

        self._tiers.store(save.entries, export, save.claim)

    def _export_block(self, slot: int, block: Entry) -> bytes:
        if shorter := self._tiers.read_shorter(block):
            end, stored = shorter
            return segments.extended(stored, self._context.export_block(slot, end, block.end))
        return self._context.export_block(slot, block.start, block.end)

    def _append_block(self, slot: int, block: bytes | memoryview, start: int, end: int) -> bool:
        context = self._context
        if all(context.append_block(slot, part, start, end) for part in segments.split(block)):
            return True
        context.truncate(slot, start)
        return False

    def _read(self, entry: Entry) -> tuple[str, bytes | memoryview]:
        found = self._tiers.read(entry)
        self._require(entry, found is not None)
        assert found
        return found

    def _require(self, entry: Entry, loaded: bool) -> None:
        if not loaded:
            self._tiers.discard(entry)
            raise UnloadableError
