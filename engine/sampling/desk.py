"""Samples replies: on the decode thread where that has proved quick, and otherwise aside.

A reply that is sampled aside sits out the steps until its token is there.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from engine.protocol.errors import RequestError
from engine.protocol.tokens import Logits, Run
from engine.sampling.lanes import Lanes
from engine.sampling.reply import Reply
from engine.scheduler.job import Job
from engine.scheduler.plan import Sampled

# The processor time that one token may take. Ordinary samplers need a few times less.
SECONDS_PER_TOKEN = 0.00025
SECONDS_PER_LOGIT = 20e-9
# A step waits this long for replies that were quick last time, so that they stay in the batch.
LEAST_PATIENCE_SECONDS = 0.002
PATIENCE_PER_STEP = 0.25
IDLE_SECONDS = 0.005  # for which new requests wait, while there is only sampling to wait for
# Changing threads costs more than most masks, so a constraint comes back after a few quick ones.
QUICK_MASKS = 8
# Time that a user's sampling takes from the decode thread beyond the allowance is a debt. It is
# forgiven slowly, and over a limit the user's replies are sampled aside.
FORGIVEN_PER_SECOND = 0.02
MOST_DEBT_SECONDS = 0.1  # enough for a garbage collection that falls into a sampler
MOST_DEBT_SECONDS_FOR_MASKS = 0.002

_LANES = Lanes("sample", width=1)


@dataclass
class _Record:
    """How one reply's sampling aside has gone so far."""

    quick_streak: int = 0
    was_slow: bool = False


class SamplingDesk:
    """Only the decode thread calls it."""

    def __init__(self, running: Sequence[Job]) -> None:
        self._running = running
        self._aside: dict[Job, Future[tuple[Sampled, bool]]] = {}
        self._records = defaultdict[Job, _Record](_Record)
        self._forgiven_at: dict[str, float] = {}

    def sample(
        self, batch: Sequence[tuple[Job, Reply | None, Run, list[Logits]]], seconds: float
    ) -> list[Sampled | None]:
        """None for a reply whose result `collect` will have. The batch took `seconds`."""
        results: list[Sampled | None] = []
        quick, allowed = [], 0.0
        patience = max(LEAST_PATIENCE_SECONDS, PATIENCE_PER_STEP * seconds)
        for job, reply, run, rows in batch:
            if not (reply and rows):
                results.append(Sampled())
                continue
            allowance = SECONDS_PER_TOKEN + SECONDS_PER_LOGIT * len(rows[0])
            if self._may_stay(job, reply):
                results.append(self._sample_here(job, reply, run, rows, allowance, patience))
                continue
            results.append(None)
            future = self._set_aside(job, reply, run, rows, patience + allowance)
            if not self._records[job].was_slow:
                quick.append(future)
                allowed += allowance * len(rows)
        if quick:
            deadline = time.monotonic() + patience + allowed
            with suppress(TimeoutError):
                for future in quick:
                    future.exception(deadline - time.monotonic())
        return results

    def collect(self, *, may_wait: bool) -> list[tuple[Job, Sampled]]:
        if not self._aside:
            return []
        if may_wait:
            wait(self._aside.values(), IDLE_SECONDS, FIRST_COMPLETED)
        results = []
        for job in [job for job, future in self._aside.items() if future.done()]:
            record = self._records[job]
            sampled, record.was_slow = self._aside.pop(job).result()
            record.quick_streak = 0 if record.was_slow else record.quick_streak + 1
            results.append((job, sampled))
        return results

    def forget(self, job: Job) -> None:
        if future := self._aside.pop(job, None):
            future.cancel()
        self._records.pop(job, None)

    def _may_stay(self, job: Job, reply: Reply) -> bool:
        if reply.sampler.may_take_seconds:
            return False
        debt = (self._forgiven_at.get(job.user, 0) - time.monotonic()) * FORGIVEN_PER_SECOND
        if not reply.sampler.is_constrained:
            return debt < MOST_DEBT_SECONDS
        return debt < MOST_DEBT_SECONDS_FOR_MASKS and self._records[job].quick_streak >= QUICK_MASKS

    def _sample_here(
        self,
        job: Job,
        reply: Reply,
        run: Run,
        rows: list[Logits],
        allowance: float,
        patience: float,
    ) -> Sampled:
        started = time.thread_time()
        deadline = time.monotonic() + patience + allowance if reply.sampler.is_constrained else None
        sampled = _sample(reply, run, rows, deadline)
        if (excess := time.thread_time() - started - allowance * len(rows)) > 0:
            now = time.monotonic()
            owed = self._forgiven_at = {u: at for u, at in self._forgiven_at.items() if at > now}
            owed[job.user] = owed.get(job.user, now) + excess / FORGIVEN_PER_SECOND
        return sampled

    def _set_aside(
        self, job: Job, reply: Reply, run: Run, rows: list[Logits], patience: float
    ) -> Future[tuple[Sampled, bool]]:
        is_slow = self._records[job].was_slow
        rivals = {
            other.user
            for other in self._running
            if other.user != job.user or (is_slow and not self._records[other].was_slow)
        }
        copies = [row.copy() for row in rows]  # the next batch overwrites them
        work = partial(_sample_aside, reply, run, copies, patience)
        future = self._aside[job] = _LANES.submit((job.user, is_slow), work, rivals=len(rivals))
        return future


def _sample_aside(
    reply: Reply, run: Run, rows: list[Logits], patience: float
) -> tuple[Sampled, bool]:
    """Also says whether it took too long, in which case the rest of the draft is dropped."""
    deadline = time.monotonic() + patience
    sampled = _sample(reply, run, rows, deadline)
    return sampled, time.monotonic() > deadline + patience * (len(sampled.pieces) > 1)


def _sample(reply: Reply, run: Run, rows: list[Logits], deadline: float | None = None) -> Sampled:
    """Without a deadline, it stops before a constrained token."""
    pieces, draft = [], run.tokens[len(run.tokens) - len(rows) + 1 :].tolist()
    try:
        for row, expected in zip(rows, [*draft, None], strict=True):
            pieces.append(reply.next(row))
            if pieces[-1].token != expected or reply.ending:
                break
            if time.monotonic() > deadline if deadline else reply.sampler.is_constrained:
                break
    except RequestError as error:
        return Sampled(pieces, error=error)
    return Sampled(pieces, reply.closing())
