"""Who gets a slot, and who gives one up."""

import time
from collections import Counter

from engine.cache.prefixes import Hit, PrefixCache
from engine.protocol.tokens import common_prefix
from engine.scheduler import chunks as scheduler
from engine.scheduler.job import Job, Progress

REPLY_HEADROOM = 64  # cells kept free for each reply, so that a new job is not paused at once
WORTH_A_CHECKPOINT = 16


class Admission:
    def __init__(self, cache: PrefixCache, granule: int = 1) -> None:
        """Prefixes are reused, and checkpoints taken, at multiples of `granule`."""
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self.prefilled = 0
        self.pauses = 0
        self._cache = cache
        self._pool = cache.pool
        self._granule = granule
        self._too_large: Job | None = None
        self._worth_waiting = WORTH_A_CHECKPOINT if cache.is_stateful else 1

    def add(self, job: Job) -> None:
        matches = self._pool.matches(job.root, job.tokens) if job.may_reuse else []
        cached = max((common for _, common in matches), default=0)
        job.due = scheduler.due(self.prefilled, len(job.tokens) - cached)
        self.waiting.append(job)

    def admit(self) -> None:
        """Start the waiting jobs that can start, most urgent first."""
        for job in [job for job in self.running if job.is_cancelled]:
            self.release(job)
        self.waiting = sorted((j for j in self.waiting if not j.is_cancelled), key=lambda j: j.due)
        if any(not job.is_background for job in self.waiting):
            for job in [job for job in self.running if job.is_background]:
                self.requeue(job)
        for job in list(self.waiting):
            if len(self.running) == len(self._pool.slots):
                return
            if self._is_awaiting(job) or (job.is_background and self._has_company()):
                continue
            if job is self._too_large:
                return
            hit = self._locate(job)
            if self._finds_leader(job, hit):
                continue
            if self.running and not self._fits(job, hit):
                self._too_large = job  # until a release; and later jobs may not slip past it
                return
            self._start(job, hit)

    def urgency(self, job: Job) -> int:
        """A job that others wait for is as urgent as they are."""
        return min([job.due, *(w.due for w in self.waiting if w.awaits and w.awaits[0] is job)])

    def spare_cells(self) -> int:
        """A cheap lower bound on the cells that can be had without pausing anyone."""
        busy = sum(job.position for job in self.running)
        return self._pool.capacity - min(busy, self._pool.used_cells)

    def make_room(self, cells: int) -> bool:
        """Free that many cells, or else pause the newest job and return False."""
        if self._cache.make_room(cells):
            return True
        self.pauses += 1
        self.requeue(self.running[-1])
        return False

    def requeue(self, job: Job) -> None:
        self.release(job)
        self.waiting.append(job)

    def release(self, job: Job) -> None:
        self.running.remove(job)
        self._too_large = None
        job.restoring = None
        self._cache.release(job.slot)

    def _has_company(self) -> bool:
        return bool(self.running) or any(not job.is_background for job in self.waiting)

    def _locate(self, job: Job) -> Hit:
        if not job.may_reuse and job.started is None:
            return Hit()
        hit = self._cache.locate(job.root, job.reusable)
        return hit.cut(self._aligned(hit.length))

    def _is_awaiting(self, job: Job) -> bool:
        if job.awaits:
            leader, position = job.awaits
            if leader in self.running and (leader.position < position or leader.restoring):
                return True
        job.awaits = None
        return False

    def _finds_leader(self, job: Job, hit: Hit) -> bool:
        """Wait for a running job that is about to compute more of this prompt than is cached."""
        leaders = [
            (leader, common)
            for leader in self.running
            if job.may_reuse and leader.root == job.root and leader.pending > 1
            if (common := common_prefix(leader.tokens, job.reusable)) > leader.position
            if common >= hit.length + self._worth_waiting
        ]
        if leaders:
            job.awaits = leader, common = max(leaders, key=lambda found: found[1])
            if self._cache.is_stateful:
                leader.checkpoints.add(common)
        return bool(leaders)

    def _fits(self, job: Job, hit: Hit) -> bool:
        busy = [other.slot for other in self.running]
        held = min(hit.shared, self._pool.shared_with(hit.source, busy)) if hit.source else 0
        promised = sum(other.pending for other in self.running) + len(job.tokens) - held
        headroom = sum(min(other.tokens_left, REPLY_HEADROOM) for other in [*self.running, job])
        return self._pool.cells(busy) + promised + headroom <= self._pool.capacity

    def _start(self, job: Job, hit: Hit) -> None:
        self.waiting.remove(job)
        if job.is_background and hit.known == len(job.tokens):
            return
        self.running.append(job)
        job.slot = self._cache.acquire(job.root, hit)
        self._cache.announce(job.slot, job.tokens)
        job.stats.slot = job.slot.id
        reused = Counter(pool=hit.shared)
        if not job.stats.computed:
            job.stats.reused, job.stats.known = reused, hit.known
        if job.slot.is_restoring:
            job.restoring = self._cache.restore(job.slot, hit, job.tokens, reused)
        if self._cache.is_stateful:
            self._plan_checkpoints(job, hit)
        if job.started is None:
            job.started = time.perf_counter()
            job.report(job, Progress(hit.length))

    def _plan_checkpoints(self, job: Job, hit: Hit) -> None:
        if hit.known >= hit.length + WORTH_A_CHECKPOINT:
            job.checkpoints.add(hit.known)  # prompts diverge here, so more may
        job.checkpoints = {self._aligned(position) for position in job.checkpoints} - {0}
        if job.position in job.checkpoints and not job.restoring:
            self._cache.take_checkpoint(job.slot)

    def _aligned(self, position: int) -> int:
        return position // self._granule * self._granule
