"""Samples replies: on the decode thread where that is sure to be quick, and otherwise aside.

A reply that is sampled aside sits out the steps until its token is there.
"""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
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
STRIKES = 4

_LANES = Lanes("sample", width=1)


class SamplingDesk:
    """Only the decode thread calls it."""

    def __init__(self, running: Sequence[Job]) -> None:
        self._running = running
        self._aside: dict[Job, Future[tuple[Sampled, bool]]] = {}
        self._slow: set[Job] = set()
        """Those whose last sampling aside took too long to wait for."""
        self._strikes: dict[Job, int] = {}
        """Rises with each token that took more than its time, and falls with each other one."""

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
            if not (reply.may_be_slow or self._strikes.get(job, 0) >= STRIKES):
                results.append(self._sample_here(job, reply, run, rows, allowance))
                continue
            results.append(None)
            future = self._set_aside(job, reply, run, rows, patience + allowance)
            if job not in self._slow:
                quick.append(future)
                allowed += allowance * len(rows)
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
            sampled, was_slow = self._aside.pop(job).result()
            (self._slow.add if was_slow else self._slow.discard)(job)
            results.append((job, sampled))
        return results

    def forget(self, job: Job) -> None:
        if future := self._aside.pop(job, None):
            future.cancel()
        self._slow.discard(job)
        self._strikes.pop(job, None)

    def _sample_here(
        self, job: Job, reply: Reply, run: Run, rows: list[Logits], allowance: float
    ) -> Sampled:
        started = time.thread_time()
        sampled = _sample(reply, run, rows)
        if time.thread_time() - started > allowance * len(rows):
            self._strikes[job] = self._strikes.get(job, 0) + 1
        elif self._strikes.get(job):
            self._strikes[job] -= 1
        return sampled

    def _set_aside(
        self, job: Job, reply: Reply, run: Run, rows: list[Logits], patience: float
    ) -> Future[tuple[Sampled, bool]]:
        is_slow = job in self._slow
        rivals = {o.user for o in self._running if not (o.user == job.user and o in self._slow)}
        copies = [row.copy() for row in rows]  # the next batch overwrites them
        work = partial(_sample_aside, reply, run, copies, patience)
        if not is_slow:
            rivals.discard(job.user)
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
    """Without a deadline, it stops before a token that may be slow."""
    pieces, draft = [], run.tokens[len(run.tokens) - len(rows) + 1 :].tolist()
    try:
        for row, expected in zip(rows, [*draft, None], strict=True):
            pieces.append(reply.next(row))
            if pieces[-1].token != expected or reply.ending:
                break
            if time.monotonic() > deadline if deadline else reply.may_be_slow:
                break
    except RequestError as error:
        return Sampled(pieces, error=error)
    return Sampled(pieces, reply.closing())
