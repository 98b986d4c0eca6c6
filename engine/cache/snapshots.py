"""The prefix cache of a model whose memory llama.cpp cannot cut into blocks.

Such a model is stateful, and a slot is still taken back to a checkpoint. But its blocks carry
nothing, and only show where a prompt has been. What leaves the pool is a *snapshot*: the state of
a whole sequence, which the tiers keep as a checkpoint under a root of its own.
"""

from engine.cache.prefixes import Hit, PrefixCache
from engine.cache.stores.catalog import Entry
from engine.cache.tiers import Stored, entries
from engine.protocol.blocks import BlockHash, link
from engine.protocol.tokens import Tokens


def snapshot_blocks(root: BlockHash, tokens: Tokens) -> list[Entry]:
    """The blocks whose checkpoints are the snapshots of these tokens."""
    return entries(link(root, b"snapshots"), tokens)


class SnapshotCache(PrefixCache):
    moves_blocks = False

    def _resume(self, hit: Hit, live: Hit, blocks: list[Entry], tokens: Tokens) -> Hit:
        """A hit has either shared tokens, or blocks and the snapshot that stands for them."""
        best = super()._resume(hit.cut(hit.shared), live, blocks, tokens)
        snapshots = snapshot_blocks(blocks[0].root, tokens)
        if snapshot := self._tiers.last_checkpoint(snapshots, after=best.length, limit=len(tokens)):
            stored = [Stored(block, block.end) for block in blocks]
            whole = Hit(blocks=stored, checkpoint=snapshot, known=max(hit.known, snapshot.end))
            return whole.cut(snapshot.end)
        return best
