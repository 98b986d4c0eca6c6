"""Bit-identical results, whatever is cached and whoever else is running.

Logits depend on the shape of each batch and on the order of a sequence's cells. So such a job
gets a fresh context to itself, computes its prompt in whole blocks, and reuses only blocks that
were computed the same way, which have a root hash of their own.
"""

from collections.abc import Iterator
from dataclasses import replace

from engine.cache.pool import Pool, Slot
from engine.cache.prefixes import PrefixCache
from engine.cache.tiers import Tiers
from engine.core import Lane, Totals
from engine.llama.context import Context
from engine.protocol.blocks import BLOCK_TOKENS
from engine.scheduler.batching import Batch, Tuning
from engine.scheduler.job import Job


class DeterministicLane(Lane):
    granule = BLOCK_TOKENS

    def __init__(
        self, context: Context, tiers: Tiers, tuning: Tuning, totals: Totals, *, is_stateful: bool
    ) -> None:
        pool = Pool(context, slots=1, capacity=tuning.context)
        cache = _BlocksOnly(context, pool, tiers, lambda _: None, is_stateful=is_stateful)
        super().__init__(context, cache, replace(tuning, can_rewind=False), totals)

    def _batches(self) -> Iterator[Batch]:
        jobs = (job for job in self.jobs.running if not job.restoring)
        yield [(job, job.run(min(job.pending, BLOCK_TOKENS))) for job in jobs]

    def _after_run(self, job: Job, tokens: int) -> None:
        if tokens < BLOCK_TOKENS:
            return
        assert isinstance(self.cache, _BlocksOnly)
        self.cache.whole_blocks = job.position
        if self.cache.is_stateful:
            # Lay the window's cells out exactly as a restore would.
            self.context.load_state(job.slot.id, self.context.export_state(job.slot.id))
            super()._after_run(job, tokens)


class _BlocksOnly(PrefixCache):
    """Keeps nothing in its slot, and stores only what was computed a whole block at a time."""

    whole_blocks = 0

    def release(self, slot: Slot) -> None:
        if slot.root and self.whole_blocks:
            for _ in self.save_blocks(slot, slot.tokens[: self.whole_blocks]):
                pass
        self.whole_blocks = 0
        self.pool.clear(slot)
        super().release(slot)
