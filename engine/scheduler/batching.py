"""Decides what goes into a batch: the replies' next tokens with their drafts, or prompt chunks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.cache.pool import Pool
from engine.protocol.tokens import Run, Tokens
from engine.scheduler import admission, chunks
from engine.scheduler.adapter_turns import AdapterTurns
from engine.scheduler.job import Job
from engine.scheduler.plan import Batch, size
from engine.scheduler.shares import PromptTurns
from engine.speculation.proposer import Ongoing, Proposer

# How long a step may take while nobody is reading. New requests and disconnects wait that long.
UNWATCHED_STEP_SECONDS = 1.0
COMPANY_SECONDS = 10.0  # of computing, for which another user is expected to ask again


@dataclass(frozen=True)
class Limits:
    context: int
    batch: int
    on_gpu: bool = False

    @property
    def watched_step_seconds(self) -> float:
        """How long prefill may hold up someone who is reading a stream."""
        return 0.05 if self.on_gpu else 0.27


class Batcher:
    def __init__(self, pool: Pool, limits: Limits, proposer: Proposer | None) -> None:
        self._pool = pool
        self._limits = limits
        self._proposer = proposer
        self._speed = chunks.PrefillSpeed()
        self._turns = AdapterTurns()
        self._prompt_turns = PromptTurns()
        self._latest_user: str | None = None
        self._alone_for = COMPANY_SECONDS

    def decodes(self, running: Sequence[Job]) -> Batch:
        jobs = [job for job in self._turns.choose(running) if job.is_decoding]
        if not (jobs and self._proposer):
            return [(job, job.run(1)) for job in jobs]
        room = min(self._limits.batch // 2, self._spare_cells(running)) - len(jobs)
        drafts = self._proposer.propose([*map(self._ongoing, jobs)], room)
        return [(job, _drafted(job.run(1), draft)) for job, draft in zip(jobs, drafts, strict=True)]

    def prefills(self, running: Sequence[Job], waiting: Sequence[Job], taken: int = 0) -> Batch:
        limits = self._limits
        jobs = [job for job in self._turns.choose(running) if not job.is_decoding]
        if not jobs:
            return []
        jobs.sort(key=lambda job: admission.urgency(job, waiting))
        first, *others = self._prompt_turns.in_order(jobs)
        jobs = [first, *(job for job in others if limits.on_gpu or self._are_alike(first, job))]
        seconds = UNWATCHED_STEP_SECONDS
        is_read = any(job.has_reader and (job.is_decoding or job.sampling) for job in running)
        if is_read or self._alone_for < COMPANY_SECONDS:
            seconds = limits.watched_step_seconds
        if first.is_background:
            seconds = limits.watched_step_seconds / 4
        room = limits.batch - taken
        budget = chunks.budget(self._speed.tokens_per_second, seconds, room)
        if not (first.stats.computed or first.is_background) and first.pending <= 2 * budget:
            budget = max(budget, min(first.pending, room))  # a short prompt is not worth splitting
        shares = chunks.share_out([job.until_checkpoint for job in jobs], budget, room)
        batch = [(job, job.run(share)) for job, share in zip(jobs, shares, strict=True) if share]
        room = min(room, self._spare_cells(running) - taken)
        return self._with_openings(batch, room, company=len(running))

    def observe(self, batch: Sequence[tuple[Job, Run]], seconds: float) -> None:
        self._turns.observe(seconds)
        self._alone_for += seconds
        if self._latest_user != (user := batch[0][0].user):
            if self._latest_user is not None:
                self._alone_for = 0.0
            self._latest_user = user
        is_decode = all(job.is_decoding for job, _ in batch)
        if self._proposer:
            self._proposer.observe([run for _, run in batch], seconds, is_decode=is_decode)
        if not is_decode:
            self._prompt_turns.observe(size(batch))
        if not is_decode and size(batch) >= chunks.TILE:
            self._speed.observe(size(batch), seconds)

    def _with_openings(self, batch: Batch, room: int, company: int) -> Batch:
        """A draft of its reply's first tokens goes behind each prompt that the batch completes."""
        if not (self._proposer and (speed := self._speed.tokens_per_second)):
            return batch
        for index, (job, run) in enumerate(batch):
            if run.outputs and not job.stats.generated and len(job.tokens) not in job.checkpoints:
                draft = self._proposer.open(self._ongoing(job), room - size(batch), company, speed)
                batch[index] = job, _drafted(run, draft)
        return batch

    def _spare_cells(self, running: Sequence[Job]) -> int:
        busy = min(sum(job.position for job in running), self._pool.used_cells)
        return self._pool.capacity - busy

    def _ongoing(self, job: Job) -> Ongoing:
        most = min(job.tokens_left, self._limits.context - len(job.tokens)) - 1
        return Ongoing(job.slot.id, job.tokens, most)

    def _are_alike(self, first: Job, second: Job) -> bool:
        shared = self._pool.shared_with(first.slot, [second.slot])
        return chunks.goes_well_with(max(first.position, second.position), shared)


def _drafted(run: Run, draft: Tokens) -> Run:
    return run._replace(tokens=np.concatenate([run.tokens, draft]), outputs=1 + len(draft))
