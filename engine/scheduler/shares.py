"""Shares a worker's slots, cells and prompt batches among the users who want them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from engine.cache.pool import Pool
from engine.scheduler import admission
from engine.scheduler.job import Job

# A user's only job keeps its slot for this many tokens, and longer where moving it costs more.
SHORTEST_TURN = 128
PROMPT_TOKENS_PER_TURN_TOKEN = 32


class Shares:
    """A user's share is its part of the slots or of the cells, whichever is larger."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._passed_over = Counter[str]()

    def in_order(self, waiting: Sequence[Job], running: Sequence[Job]) -> Iterator[Job]:
        """Always the next job of the user who has least. `running` may change meanwhile."""
        lines = _by_user(waiting[::-1])
        passed = self._passed_over = Counter({user: self._passed_over[user] for user in lines})
        shares: dict[str, float] = {}
        seen: list[Job] = []
        while lines:
            if len(lines) > 1 and seen != running:
                seen = list(running)
                shares = {user: self._share(jobs) for user, jobs in _by_user(seen).items()}
            user = min(lines, key=lambda u: (shares.get(u, 0), -passed[u], lines[u][-1].due))
            yield lines[user].pop()
            if not lines[user]:
                del lines[user]

    def send_to_back(self, user: str) -> None:
        self._passed_over.update(list(self._passed_over))
        self._passed_over[user] = -1  # behind those who have yet to come, too

    def in_the_way_of(self, job: Job, running: Sequence[Job]) -> Job | None:
        """The running job that must make room for this one, if there is any."""
        others = _by_user(running)
        own = others.pop(job.user, [])
        wanted = self._share([*own, job])
        for *older, newest in sorted(others.values(), key=self._share, reverse=True):
            # Whoever gives way still has as much afterwards, so the two never swap back.
            if self._share(older) >= wanted:
                return newest
        return None if own else next(filter(_has_had_its_turn, running), None)

    def newest_of_largest(self, running: Sequence[Job]) -> Job:
        """Of the users with several jobs, if there are any. A lone job is never starved."""
        several = [jobs for jobs in _by_user(running).values() if len(jobs) > 1]
        return max(several, key=self._share, default=running)[-1]

    def _share(self, jobs: Sequence[Job]) -> float:
        cells = sum(len(job.tokens) for job in jobs)
        return max(len(jobs) / len(self._pool.slots), cells / self._pool.capacity)


class PromptTurns:
    """Each user has one prompt in line at a time, so a backlog gains nothing by its age."""

    def __init__(self) -> None:
        self._computed = 0
        self._due: dict[Job, int] = {}

    def in_order(self, most_urgent_first: Sequence[Job]) -> list[Job]:
        fronts = [jobs[0] for jobs in _by_user(most_urgent_first).values()]
        due = self._due = {
            job: self._due.get(job, admission.due(self._computed, job.pending)) for job in fronts
        }
        return [
            *sorted(fronts, key=due.__getitem__),
            *(j for j in most_urgent_first if j not in due),
        ]

    def observe(self, tokens: int) -> None:
        self._computed += tokens


def _by_user(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    found = defaultdict(list)
    for job in jobs:
        found[job.user].append(job)
    return found


def _has_had_its_turn(job: Job) -> bool:
    turn = max(SHORTEST_TURN, len(job.prompt) // PROMPT_TOKENS_PER_TURN_TOKEN)
    return job.stats.generated - job.turn_began >= turn
