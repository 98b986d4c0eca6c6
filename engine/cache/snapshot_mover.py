"""Moves the KV of a model that has snapshots in place of blocks. See `snapshots.py`."""

from dataclasses import replace

from engine.cache.mover import KvMover, UnloadableError
from engine.cache.operations import CopyState, Operation, Restore, Restored, Save, Share, Truncate
from engine.cache.snapshots import snapshot_blocks
from engine.cache.stores.catalog import Claim, Entry
from engine.cache.tiers import Tiers
from engine.llama.context import Context
from engine.protocol.blocks import BlockHash

# A snapshot at every turn would write bytes by the square of a chat's length. With this growth
# between two, they add up to 21 times the last, and at least 95% of a chat is always in one.
GROWTH = 1.05
EMPTY_BLOCK = b"\0"


class SnapshotMover(KvMover):
    def __init__(self, context: Context, tiers: Tiers, *, shares_cells: bool) -> None:
        super().__init__(context, tiers)
        self._shares_cells = shares_cells

    def apply(self, operation: Operation) -> None:
        context = self._context
        match operation:
            case Share(source, target, length):
                if self._shares_cells:
                    context.share(source, target, -1)
                else:  # llama.cpp would put its copy off until the next batch
                    loaded = context.load_sequence(target, context.export_sequence(source))
                    assert loaded, "every sequence has cells of its own"
                context.cut(target, length)
            case Truncate(slot, length) if length:
                context.cut(slot, length)
            case CopyState(is_placeholder=True):
                pass
            case _:
                super().apply(operation)

    def restore(self, restore: Restore, deadline: float) -> Restored:
        slot, start, blocks, snapshot, _ = restore
        if not blocks:
            restored = super().restore(restore, deadline)
            if restored.is_complete:
                self._context.cut(slot, start)
            return restored
        assert snapshot
        try:
            tier, state = self._read(snapshot)
            self._require(snapshot, self._context.load_sequence(slot, state))
        except UnloadableError:
            return Restored([], has_failed=True)
        return Restored([tier] * len(blocks), is_complete=True)

    def _save(self, save: Save) -> None:
        super()._save(save)
        for entry in save.entries:
            if entry.is_checkpoint and self._tiers.stores:  # so the slot ends where `tokens` do
                self._save_snapshot(save, entry.root)

    def _export_block(self, slot: int, block: Entry) -> bytes:
        return EMPTY_BLOCK

    def _save_snapshot(self, save: Save, root: BlockHash) -> None:
        tiers, length = self._tiers, len(save.tokens)
        blocks = snapshot_blocks(root, save.tokens)
        last = tiers.last_checkpoint(blocks, after=0, limit=length)
        if last and length < last.end * GROWTH:
            tiers.touch([last], length)
            if held := tiers.in_memory(last):  # the disk may have dropped it
                tiers.store([last], lambda _: held, Claim(length))
            return
        if last:
            self._demote_before(last, blocks)
        snapshot = replace(blocks[-1], is_checkpoint=True)
        tiers.store([snapshot], lambda _: self._context.export_sequence(save.slot), Claim(length))

    def _demote_before(self, last: Entry, blocks: list[Entry]) -> None:
        """A chat's old snapshots must not push other chats out.

        One that is twice as long as the one before it may end a system prompt or a shared document.
        """
        older = self._tiers.last_checkpoint(blocks, after=0, limit=last.end - 1)
        if older and self._tiers.last_checkpoint(blocks, after=older.end // 2, limit=older.end - 1):
            for store in self._tiers.stores:
                store.demote(older)
