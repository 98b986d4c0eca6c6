"""The jobs of one llama.cpp context, advanced together one step at a time."""

import time
from dataclasses import dataclass

import numpy as np

from engine.cache.blocks import BLOCK_TOKENS
from engine.cache.prefixes import PrefixCache, RestoreError
from engine.decoding import scheduler
from engine.decoding.admission import Admission
from engine.decoding.drafting import Drafter, draft
from engine.decoding.job import Finished, Job, Progress
from engine.decoding.timing import DecodeCost, PrefillSpeed
from engine.errors import RequestError
from engine.llama.context import Context, LlamaError, Run
from engine.tokens import Logits, as_tokens

RESTORE_SECONDS_PER_STEP = 0.05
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
        return 0.05 if self.on_gpu else 0.25


@dataclass
class Totals:
    computed: int = 0
    precomputed: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0


class Lane:
    def __init__(
        self, context: Context, cache: PrefixCache, tuning: Tuning, totals: Totals
    ) -> None:
        self.jobs = Admission(cache)
        self.speed = PrefillSpeed()
        self.context = context
        self.cache = cache
        self._tuning = tuning
        self._totals = totals
        self._drafter = Drafter() if tuning.drafts and tuning.can_rewind else None
        self._decode_cost = DecodeCost()

    @property
    def is_busy(self) -> bool:
        return bool(self.jobs.running or self.jobs.waiting)

    def step(self) -> None:
        """Give each reply a token, and the most urgent prompt a chunk."""
        self.jobs.admit()
        self._restore()
        if self._tuning.on_gpu:
            decodes = self._decodes()
            self._compute(decodes + self._prefills(taken=_size(decodes)))
        else:
            self._compute(self._decodes())
            self._compute(self._prefills())

    def _restore(self) -> None:
        deadline = time.perf_counter() + RESTORE_SECONDS_PER_STEP
        for job in sorted(self.jobs.running, key=lambda job: job.due):
            try:
                while job.restoring and time.perf_counter() < deadline:
                    if not self.jobs.make_room(min(BLOCK_TOKENS, job.pending)):
                        return
                    next(job.restoring)
            except StopIteration:
                job.restoring = None
            except RestoreError:
                self.jobs.requeue(job)
            if job in self.jobs.running and not (job.pending or job.restoring):
                self._finish(job)

    def _decodes(self) -> Batch:
        jobs = [job for job in self.jobs.running if job.is_decoding]
        lengths = [0] * len(jobs)
        if jobs and self._drafter:
            guesses = [(job.guess, len(job.tokens), self._longest_draft(job)) for job in jobs]
            room = min(self._tuning.batch // 2, self.jobs.spare_cells()) - len(jobs)
            lengths = self._drafter.lengths(guesses, max(0, room), self._decode_cost)
        batch = []
        for job, length in zip(jobs, lengths, strict=True):
            tokens = job.tokens[-1:]
            if job.guess and length:
                tokens = np.concatenate([tokens, draft(job.guess, job.tokens, length)])
            batch.append((job, Run(job.slot.id, job.position, tokens, len(tokens))))
        return batch

    def _longest_draft(self, job: Job) -> int:
        return min(job.tokens_left, self._tuning.context - len(job.tokens)) - 1

    def _prefills(self, taken: int = 0) -> Batch:
        running, tuning = self.jobs.running, self._tuning
        jobs = [job for job in running if not job.restoring and not job.is_decoding]
        if not jobs:
            return []
        seconds = UNWATCHED_STEP_SECONDS
        if any(job.has_reader and job.is_decoding for job in running):
            seconds = tuning.watched_step_seconds
        if jobs[0].is_background:
            seconds = tuning.watched_step_seconds / 4
        room = tuning.batch - taken
        budget = scheduler.budget(self.speed.tokens_per_second, seconds, room)
        demands = [scheduler.Demand(self.jobs.urgency(job), job.until_checkpoint) for job in jobs]
        shares = scheduler.share_out(demands, budget, room, mixes=tuning.on_gpu)
        return [(job, job.run(share)) for job, share in zip(jobs, shares, strict=True) if share]

    def _compute(self, batch: Batch) -> None:
        if not batch or not self.jobs.make_room(_size(batch)):
            return
        prompt_tokens = sum(len(run.tokens) for job, run in batch if not job.is_decoding)
        started = time.perf_counter()
        try:
            rows = iter(self._decode([run for _, run in batch], prompt_tokens))
        except LlamaError as error:
            for job, _ in batch:
                self.cache.pool.clear(job.slot)
                self._fail(job, RequestError(f"Inference failed: {error}", status=500))
            return
        seconds = time.perf_counter() - started
        if prompt_tokens >= scheduler.TILE:
            self.speed.observe(_size(batch), seconds)
        elif not prompt_tokens:
            attended = sum(len(run.tokens) * run.start for _, run in batch)
            self._decode_cost.observe(_size(batch), attended, seconds)
        for job, run in batch:
            try:
                self._advance(job, run, [next(rows) for _ in range(run.outputs)])
            except RequestError as error:
                self._fail(job, error)

    def _decode(self, runs: list[Run], prompt_tokens: int) -> list[Logits]:
        pads = self._tuning.can_rewind and not self._tuning.on_gpu
        if not (pads and (padding := scheduler.padding(prompt_tokens))):
            return self.context.decode(runs)
        last = runs[-1]
        filler = Run(
            last.sequence, last.start + len(last.tokens), np.resize(last.tokens, padding), 0
        )
        rows = self.context.decode([*runs, filler])
        self.context.truncate(filler.sequence, filler.start)
        return rows

    def _advance(self, job: Job, run: Run, rows: list[Logits]) -> None:
        drafted = max(0, run.outputs - 1)
        if not (job.usage.generated and job.is_decoding):
            self._count_prefill(job, len(run.tokens))
        self.cache.pool.extend(job.slot, run.tokens)
        self._after_run(job, len(run.tokens))
        if rows:
            self._generate(job, rows, run.tokens[len(run.tokens) - drafted :].tolist())
        elif job.pending:
            job.clock()
            job.report(job, Progress(job.position))
        else:
            self._finish(job)

    def _count_prefill(self, job: Job, tokens: int) -> None:
        self.jobs.prefilled += tokens
        if not (job.usage.truncated and job.usage.generated):  # or it is no longer the prompt
            job.usage.computed += tokens
        if job.is_background:
            self._totals.precomputed += tokens
        else:
            self._totals.computed += tokens

    def _after_run(self, job: Job, tokens: int) -> None:
        if job.position in job.checkpoints and not job.usage.generated:
            self.cache.take_checkpoint(job.slot)

    def _generate(self, job: Job, rows: list[Logits], drafted: list[int]) -> None:
        """Sample from each row for as long as the samples agree with the draft."""
        assert job.reply
        job.clock()
        before = job.usage.generated
        try:
            for row, expected in zip(rows, [*drafted, None], strict=True):
                piece = job.reply.next(row)
                job.tokens = np.concatenate([job.tokens, as_tokens([piece.token])])
                job.usage.generated += 1
                job.report(job, piece)
                if self._drafter:
                    job.guess = self._drafter.follow(job.guess, job.tokens)
                if piece.token != expected or job.reply.ending:
                    break
        finally:
            self.cache.pool.truncate(
                job.slot, max(len(job.tokens) - 1, job.position - len(drafted))
            )
        generated = job.usage.generated - before
        job.usage.drafted += len(drafted)
        job.usage.accepted += generated - 1
        self._totals.drafted += len(drafted)
        self._totals.accepted += generated - 1
        self._totals.generated += generated
        if job.reply.ending or not job.tokens_left:
            self._finish(job)
        elif len(job.tokens) >= self._tuning.context:
            self._overflow(job)

    def _overflow(self, job: Job) -> None:
        """Shifting KV would change results, so the recent text is computed again instead."""
        job.usage.truncated = True
        if job.keep_on_overflow is None:
            self._finish(job)
            return
        self.jobs.requeue(job)
        kept = min(job.keep_on_overflow, self._tuning.context * 7 // 8)
        recent = (self._tuning.context - kept) // 2
        job.tokens = np.concatenate([job.tokens[:kept], job.tokens[-recent:]])
        job.guess, job.checkpoints = None, set()

    def _finish(self, job: Job) -> None:
        job.clock()
        self.jobs.release(job)
        if job.pins_slot:
            self.cache.pin(job.slot)
        if reply := job.reply:
            job.report(
                job, Finished(reply.ending or "limit", reply.text.flush(), reply.text.stopped_by)
            )
        else:
            job.report(job, Finished("limit", "", None))

    def _fail(self, job: Job, error: RequestError) -> None:
        self.jobs.release(job)
        job.report(job, error)


def _size(batch: Batch) -> int:
    return sum(len(run.tokens) for _, run in batch)
