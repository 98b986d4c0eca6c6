"""Decides what goes into the next batch: decode steps, prompt chunks, and drafts for both."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from engine.cache.pool import Pool
from engine.llama.context import Run
from engine.scheduler import chunks as scheduler
from engine.scheduler.admission import Admission
from engine.scheduler.job import Job
from engine.speculation.costs import DecodeCost, PrefillSpeed
from engine.speculation.ngrams import LEAST_CHANCE, Candidate, Drafter, Guess, draft
from engine.speculation.steady import SteadyDrafts

# How long a step may take while nobody is reading. New requests and disconnects wait that long.
UNWATCHED_STEP_SECONDS = 1.0

Batch = list[tuple[Job, Run]]


@dataclass(frozen=True)
class Tuning:
    context: int
    batch: int
    on_gpu: bool
    can_rewind: bool  # needed to take back rejected drafts and padding
    drafts: bool

    @property
    def watched_step_seconds(self) -> float:
        """How long prefill may hold up someone who is reading a stream."""
        return 0.05 if self.on_gpu else 0.27


def size(batch: Batch) -> int:
    return sum(len(run.tokens) for _, run in batch)


class Batcher:
    def __init__(self, jobs: Admission, pool: Pool, tuning: Tuning) -> None:
        self.drafter = Drafter() if tuning.drafts and tuning.can_rewind else None
        self._steady = SteadyDrafts(self.drafter) if self.drafter and tuning.on_gpu else None
        self._jobs = jobs
        self._pool = pool
        self._tuning = tuning
        self._speed = PrefillSpeed()
        self._decode_cost = DecodeCost()

    def batches(self) -> Iterator[Batch]:
        """One step's batches. Each is planned once the one before it has been computed."""
        if self._tuning.on_gpu:
            decodes = self._decodes()
            yield decodes + self._prefills(taken=size(decodes))
        else:  # where a prompt chunk would pay for the cells of every reply beside it
            yield self._decodes()
            yield self._prefills()

    def observe(self, batch: Batch, seconds: float) -> None:
        if self._steady:
            self._steady.costs.observe(size(batch), seconds)
        if all(job.is_decoding for job, _ in batch):
            attended = sum(len(run.tokens) * run.start for _, run in batch)
            self._decode_cost.observe(size(batch), attended, seconds)
        elif size(batch) >= scheduler.TILE:
            self._speed.observe(size(batch), seconds)

    def _decodes(self) -> Batch:
        batch = [(job, job.run(1)) for job in self._jobs.running if job.is_decoding]
        if not (batch and self.drafter):
            return batch
        room = min(self._tuning.batch // 2, self._jobs.spare_cells()) - len(batch)
        candidates = [self._candidate(job) for job, _ in batch]
        if self._steady:
            lengths = self._steady.lengths(candidates, room)
        else:
            lengths = self.drafter.lengths(candidates, room, self._decode_cost)
        return [_drafted(*item, length) for item, length in zip(batch, lengths, strict=True)]

    def _prefills(self, taken: int = 0) -> Batch:
        running, tuning = self._jobs.running, self._tuning
        jobs = [job for job in running if not job.restoring and not job.is_decoding]
        if not jobs:
            return []
        first, *others = sorted(jobs, key=self._jobs.urgency)
        jobs = [first, *(job for job in others if tuning.on_gpu or self._are_alike(first, job))]
        seconds = UNWATCHED_STEP_SECONDS
        if any(job.has_reader and job.is_decoding for job in running):
            seconds = tuning.watched_step_seconds
        if first.is_background:
            seconds = tuning.watched_step_seconds / 4
        room = tuning.batch - taken
        budget = scheduler.budget(self._speed.tokens_per_second, seconds, room)
        if not (first.stats.computed or first.is_background) and first.pending <= 2 * budget:
            budget = max(budget, min(first.pending, room))  # a short prompt is not worth splitting
        shares = scheduler.share_out([job.until_checkpoint for job in jobs], budget, room)
        batch = [(job, job.run(share)) for job, share in zip(jobs, shares, strict=True) if share]
        return self._with_openings(batch, min(room, self._jobs.spare_cells() - taken))

    def _with_openings(self, batch: Batch, room: int) -> Batch:
        """Draft the start of a reply behind its prompt, where a token costs far less than later."""
        if not (self.drafter and (speed := self._speed.tokens_per_second)):
            return batch
        for index, (job, run) in enumerate(batch):
            if run.outputs and not job.stats.generated and len(job.tokens) not in job.checkpoints:
                job.guess = self.drafter.open(job.tokens)
                company = len(self._jobs.running)
                later = self._decode_cost.predict(company, company * len(job.tokens)) / company
                break_even = max(LEAST_CHANCE, 1 / speed / later)
                length = len(self.drafter.chances(self._candidate(job), break_even))
                batch[index] = _drafted(job, run, min(length, room - size(batch)))
        return batch

    def _candidate(self, job: Job) -> Candidate:
        most = min(job.tokens_left, self._tuning.context - len(job.tokens)) - 1
        return Candidate(job.guess, len(job.tokens), most)

    def _are_alike(self, first: Job, second: Job) -> bool:
        shared = self._pool.shared_with(first.slot, [second.slot])
        return scheduler.goes_well_with(max(first.position, second.position), shared)


def _drafted(job: Job, run: Run, length: int) -> tuple[Job, Run]:
    if length <= 0:
        return job, run
    guess = job.guess or Guess(len(job.tokens) - 1, 0)  # filler
    tokens = np.concatenate([run.tokens, draft(guess, job.tokens, length)])
    return job, run._replace(tokens=tokens, outputs=1 + length)
