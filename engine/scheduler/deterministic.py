"""Bit-identical results, whatever is cached and whoever else is running.

Logits depend on the shape of each batch and on the order of a sequence's cells. So such a job
gets a fresh context to itself, computes its prompt in whole blocks, and reuses only blocks that
were computed the same way, which have a root hash of their own.
"""

from collections.abc import Callable

from engine.cache.operations import CopyState
from engine.protocol.blocks import BLOCK_TOKENS
from engine.scheduler.job import Job
from engine.scheduler.plan import Plan
from engine.scheduler.scheduler import Scheduler


class DeterministicScheduler(Scheduler):
    """Keeps nothing in its slot, and stores only what was computed a whole block at a time."""

    granule = BLOCK_TOKENS

    def _batch_kinds(self) -> list[Callable[[], Plan]]:
        return [self._plan_block]

    def _plan_block(self) -> Plan:
        jobs = (job for job in self.running if not (job.restoring or job.sampling))
        return self._plan([(job, job.run(min(job.pending, BLOCK_TOKENS))) for job in jobs])

    def _after_run(self, job: Job, tokens: int) -> None:
        if tokens < BLOCK_TOKENS:
            return
        self.cache.saver.save_blocks(job.slot, job.position - BLOCK_TOKENS, job.position)
        if self.cache.is_stateful:
            # Lay the window's cells out exactly as a restore would.
            self.pool.operations.append(CopyState(job.slot.id, job.slot.id))
            super()._after_run(job, tokens)

    def _release(self, job: Job) -> None:
        self.pool.clear(job.slot)
        super()._release(job)
