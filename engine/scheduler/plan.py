"""One step's work as the scheduler plans it, and what came of it."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.cache.operations import Operation, Restore, Restored
from engine.protocol.errors import RequestError
from engine.protocol.tokens import Run
from engine.scheduler.job import Job
from engine.scheduler.reports import Finished, Piece, Report

Batch = list[tuple[Job, Run]]
Reports = list[tuple[Job, Report]]


class Plan(NamedTuple):
    """`operations` come first. Then a step either restores blocks or computes a batch."""

    operations: Sequence[Operation] = ()
    restores: Sequence[tuple[Job, Restore]] = ()
    batch: Sequence[tuple[Job, Run]] = ()
    reports: Sequence[tuple[Job, Report]] = ()


class Sampled(NamedTuple):
    """From one run: a token for each of its outputs, for as long as they agree with its draft."""

    pieces: Sequence[Piece] = ()
    closing: Finished = Finished()
    """How the reply ends if it ends here. Any ending but `limit` says that it has."""
    error: RequestError | None = None


class Results(NamedTuple):
    """In the order of the plan's `restores` and `batch`."""

    restored: Sequence[Restored] = ()
    sampled: Sequence[Sampled | None] = ()
    """None where that goes on in another thread. `Scheduler.resume` then gets the result."""
    seconds: float = 0.0
    """That the batch took."""
    failure: RequestError | None = None
    """Of the whole batch."""


def size(batch: Sequence[tuple[Job, Run]]) -> int:
    return sum(len(run.tokens) for _, run in batch)
