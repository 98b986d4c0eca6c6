"""Whether a waiting job should start now. These functions only look."""

from collections.abc import Sequence

from engine.cache.pool import Pool
from engine.cache.prefixes import Hit
from engine.protocol.admission import Demand, fit_together
from engine.protocol.tokens import common_prefix
from engine.scheduler.job import Job

PATIENCE = 4


def due(prefilled_so_far: int, tokens: int) -> int:
    """A place in line. A short prompt passes a long one, but only for so long."""
    return prefilled_so_far + PATIENCE * tokens


def urgency(job: Job, waiting: Sequence[Job]) -> int:
    """A job that others wait for is as urgent as they are."""
    return min([job.due, *(w.due for w in waiting if w.awaits and w.awaits[0] is job)])


def leader_of(job: Job, running: Sequence[Job], at_least: int) -> tuple[Job, int] | None:
    """The running job that is about to compute the most of this prompt, and how much."""
    leaders = (
        (leader, common)
        for leader in running
        if job.may_reuse and leader.root == job.root and leader.pending > 1
        if (common := common_prefix(leader.tokens, job.reusable)) > leader.position
        if common >= at_least
    )
    return max(leaders, key=lambda found: found[1], default=None)


def is_awaiting(job: Job, running: Sequence[Job]) -> bool:
    if not job.awaits:
        return False
    leader, position = job.awaits
    return leader in running and (leader.position < position or leader.restoring is not None)


def fits(job: Job, hit: Hit, running: Sequence[Job], pool: Pool) -> bool:
    busy = [other.slot for other in running]
    held = min(hit.shared, pool.shared_with(hit.source, busy)) if hit.source else 0
    demands = [Demand(other.pending, other.tokens_left) for other in running]
    demands.append(Demand(len(job.tokens) - held, job.tokens_left))
    return fit_together(demands, pool.capacity - pool.cells(busy))
