"""The jobs of one llama.cpp context, advanced together one step at a time."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from engine.cache.prefixes import PrefixCache, RestoreError
from engine.llama.context import Context, LlamaError, Run
from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import RequestError
from engine.protocol.tokens import Logits, as_tokens
from engine.scheduler import chunks as scheduler
from engine.scheduler.admission import Admission
from engine.scheduler.batching import Batch, Batcher, Tuning, size
from engine.scheduler.job import Finished, Job, Progress, Report

RESTORE_SECONDS_PER_STEP = 0.05


@dataclass
class Totals:
    computed: int = 0
    precomputed: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0


class Lane:
    granule = 1

    def __init__(
        self, context: Context, cache: PrefixCache, tuning: Tuning, totals: Totals
    ) -> None:
        self.jobs = Admission(cache, self.granule)
        self.context = context
        self.cache = cache
        self._tuning = tuning
        self._totals = totals
        self._batcher = Batcher(self.jobs, cache.pool, tuning)
        self._held: list[tuple[Job, Report]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self.jobs.running or self.jobs.waiting)

    def step(self) -> None:
        """Give each reply a token, and the most urgent prompt a chunk."""
        if self._held and (self.jobs.waiting or any(job.restoring for job in self.jobs.running)):
            self._send_reports()  # evictions and restores can take long
        self.jobs.admit()
        self._restore()
        for batch in self._batches():
            if batch and self.jobs.make_room(size(batch)):
                self._compute(batch)
        if not self.jobs.running:
            self._send_reports()

    def _report(self, job: Job, report: Report) -> None:
        """A GPU would idle while the HTTP thread wrote, so reports wait until it has work again."""
        if self._tuning.on_gpu:
            self._held.append((job, report))
        else:
            job.report(job, report)

    def _send_reports(self) -> None:
        for job, report in self._held:
            job.report(job, report)
        self._held.clear()

    def _batches(self) -> Iterator[Batch]:
        return self._batcher.batches()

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

    def _compute(self, batch: Batch) -> None:
        self._send_reports()
        started = time.perf_counter()
        try:
            rows = iter(self._decode(batch))
        except LlamaError as error:
            for job, _ in batch:
                self.cache.pool.clear(job.slot)
                self._fail(job, RequestError(f"Inference failed: {error}", status=500))
            return
        self._batcher.observe(batch, time.perf_counter() - started)
        for job, run in batch:
            try:
                self._advance(job, run, [next(rows) for _ in range(run.outputs)])
            except RequestError as error:
                self._fail(job, error)

    def _decode(self, batch: Batch) -> list[Logits]:
        runs = [run for _, run in batch]
        pads = self._tuning.can_rewind and not self._tuning.on_gpu and len(batch) == 1
        if not (pads and (padding := scheduler.padding(size(batch)))):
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
        if not (job.stats.generated and job.is_decoding):
            self._count_prefill(job, len(run.tokens) - drafted)
        self.cache.pool.extend(job.slot, run.tokens)
        self._after_run(job, len(run.tokens))
        if not job.stats.generated:
            job.clock()
            self._report(job, Progress(job.position - drafted))
        if rows:
            self._generate(job, rows, run.tokens[len(run.tokens) - drafted :].tolist())
        elif not job.pending:
            self._finish(job)

    def _count_prefill(self, job: Job, tokens: int) -> None:
        self.jobs.prefilled += tokens
        if not (job.stats.truncated and job.stats.generated):  # or it is no longer the prompt
            job.stats.computed += tokens
        if job.is_background:
            self._totals.precomputed += tokens
        else:
            self._totals.computed += tokens

    def _after_run(self, job: Job, tokens: int) -> None:
        if job.position in job.checkpoints and not job.stats.generated:
            self.cache.take_checkpoint(job.slot)

    def _generate(self, job: Job, rows: list[Logits], drafted: list[int]) -> None:
        """Sample from each row for as long as the samples agree with the draft."""
        assert job.reply
        job.clock()
        before = job.stats.generated
        try:
            for row, expected in zip(rows, [*drafted, None], strict=True):
                piece = job.reply.next(row)
                job.tokens = np.concatenate([job.tokens, as_tokens([piece.token])])
                job.stats.generated += 1
                self._report(job, piece)
                if drafter := self._batcher.drafter:
                    job.guess = drafter.follow(job.guess, job.tokens)
                if piece.token != expected or job.reply.ending:
                    break
        finally:
            self.cache.pool.truncate(
                job.slot, max(len(job.tokens) - 1, job.position - len(drafted))
            )
        generated = job.stats.generated - before
        job.stats.drafted += len(drafted)
        job.stats.accepted += generated - 1
        self._totals.drafted += len(drafted)
        self._totals.accepted += generated - 1
        self._totals.generated += generated
        if job.reply.ending or not job.tokens_left:
            self._finish(job)
        elif len(job.tokens) >= self._tuning.context:
            self._overflow(job)

    def _overflow(self, job: Job) -> None:
        """Shifting KV would change results, so the recent text is computed again instead."""
        job.stats.truncated = True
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
            self._report(
                job, Finished(reply.ending or "limit", reply.text.flush(), reply.text.stopped_by)
            )
        else:
            self._report(job, Finished("limit", "", None))

    def _fail(self, job: Job, error: RequestError) -> None:
        self.jobs.release(job)
        self._report(job, error)
