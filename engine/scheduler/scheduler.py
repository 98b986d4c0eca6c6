"""Decides what each step does, and is the only writer of a job's state. It calls no model."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from engine.cache.operations import Restored
from engine.cache.prefixes import Hit, PrefixCache
from engine.protocol.tokens import Run, as_tokens
from engine.scheduler import admission
from engine.scheduler.batching import Batcher, Limits
from engine.scheduler.job import Job
from engine.scheduler.plan import Batch, Plan, Reports, Results, Sampled, size
from engine.scheduler.reports import Finished, Progress, Report
from engine.scheduler.shares import Shares
from engine.speculation.proposer import Proposer

WORTH_A_CHECKPOINT = 16
MOST_FOLLOWERS_PER_STEP = 16  # of one user, since each takes a look-up


@dataclass
class Totals:
    computed: int = 0
    precomputed: int = 0
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    pauses: int = 0


class Scheduler:
    granule = 1
    """Prefixes are reused, and checkpoints taken, at multiples of this."""

    def __init__(
        self, cache: PrefixCache, limits: Limits, totals: Totals, proposer: Proposer | None = None
    ) -> None:
        self.waiting: list[Job] = []
        self.running: list[Job] = []
        self.cache, self.pool, self.limits = cache, cache.pool, limits
        self._totals = totals
        self._proposer = proposer
        self._batcher = Batcher(cache.pool, limits, proposer)
        self._shares = Shares(cache.pool)
        self._turns = deque([self._plan_restores, *self._batch_kinds()])
        self._too_large: Job | None = None
        self._reports: Reports = []
        self._now = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting or self.pool.operations)

    def add(self, job: Job) -> None:
        matches = self.pool.matches(job.root, job.tokens) if job.may_reuse else []
        cached = max((common for _, common in matches), default=0)
        prefilled = self._totals.computed + self._totals.precomputed
        job.due = admission.due(prefilled, len(job.tokens) - cached)
        self.waiting.append(job)

    def cancel(self, job: Job) -> None:
        """What it has computed stays cached."""
        if job in self.running:
            self._release(job)
        elif job in self.waiting:
            self.waiting.remove(job)

    def schedule(self, now: float) -> Plan:
        """Start the jobs that can start, and plan the kind of work whose turn it is."""
        self._now = now
        work = self._next_work() if self._admit() else Plan()
        operations = self.cache.end_step(now, size(work.batch))
        return work._replace(operations=operations, reports=self._take_reports())

    def update(self, plan: Plan, results: Results, now: float) -> Reports:
        """Bring the jobs and the pool's books up to date with what the step did."""
        self._now = now
        for (job, _), restored in zip(plan.restores, results.restored, strict=True):
            self._update_restore(job, restored)
        if results.failure:
            for job, _ in plan.batch:
                self.pool.clear(job.slot)
                self._end(job, results.failure)
        elif plan.batch:
            self._batcher.observe(plan.batch, results.seconds)
            for (job, run), sampled in zip(plan.batch, results.sampled, strict=True):
                self._update_run(job, run, sampled)
        return self._take_reports()

    def resume(self, job: Job, sampled: Sampled, now: float) -> Reports:
        """Take in what was sampled in another thread. The job may have lost its slot meanwhile."""
        assert job.sampling
        self._now = now
        run, job.sampling = job.sampling, None
        self._update_reply(job, run, sampled)
        return self._take_reports()

    # Who starts.

    def _admit(self) -> bool:
        """Most urgent first. False if a save must be carried out before the rest are looked at."""
        if not self.waiting:
            return True
        if not all(job.is_background for job in self.waiting):
            for job in [job for job in self.running if job.is_background]:
                self._requeue(job)
        self.waiting.sort(key=lambda job: job.due)
        followers = Counter[str]()
        for job in self._shares.in_order(self.waiting, self.running):
            is_full = len(self.running) == len(self.pool.slots)
            if is_full and not self._shares.in_the_way_of(job, self.running):
                break
            if admission.is_awaiting(job, self.running) or self._must_give_way(job):
                continue
            if job.sampling or followers[job.user] >= MOST_FOLLOWERS_PER_STEP:
                continue
            if job is self._too_large and not self._shares.in_the_way_of(job, self.running):
                break
            if self.cache.is_saving:
                return not self.cache.is_taking_checkpoint
            hit = self._locate(job)
            if self._finds_leader(job, hit):
                followers[job.user] += 1
                continue
            if is_full or not admission.fits(job, hit, self.running, self.pool):
                if self._preempt_for(job):
                    return self._admit()
                self._too_large = job  # until a release; and later jobs may not slip past it
                break
            if not self.cache.prepare(hit):
                break
            self._start(job, hit)
        return True

    def _preempt_for(self, job: Job) -> bool:
        if other := self._shares.in_the_way_of(job, self.running):
            self._shares.send_to_back(other.user)
            self._pause(other)
        return other is not None

    def _must_give_way(self, job: Job) -> bool:
        has_company = self.running or not all(other.is_background for other in self.waiting)
        return job.is_background and bool(has_company)

    def _locate(self, job: Job) -> Hit:
        if not job.may_reuse and job.started is None:
            return Hit()
        hit = self.cache.locate(job.root, job.reusable)
        return hit.cut(self._aligned(hit.length))

    def _finds_leader(self, job: Job, hit: Hit) -> bool:
        """Wait for a running job that is about to compute more of this prompt than is cached."""
        gain = WORTH_A_CHECKPOINT if self.cache.is_stateful else 1
        job.awaits = admission.leader_of(job, self.running, at_least=hit.length + gain)
        if job.awaits and self.cache.is_stateful:
            leader, common = job.awaits
            leader.checkpoints |= {common}
        return job.awaits is not None

    def _start(self, job: Job, hit: Hit) -> None:
        self.waiting.remove(job)
        if job.is_background and hit.known == len(job.tokens):
            self._reports.append((job, Finished()))
            return
        self.running.append(job)
        self._shares.send_to_back(job.user)
        job.turn_began = job.stats.generated
        job.slot = self.cache.acquire(job.root, hit)
        job.restoring = hit if job.slot.is_restoring else None
        job.stats.slot = job.slot.id
        self.cache.announce(job.slot, job.tokens)
        if not job.stats.computed:
            job.stats.reused, job.stats.known = Counter(pool=hit.shared), hit.known
        if self.cache.is_stateful:
            self._plan_checkpoints(job, hit)
        if job.started is None:
            job.started = self._now
            self._reports.append((job, Progress(hit.length)))
        if not (job.pending or job.restoring):
            self._end(job, Finished())

    def _plan_checkpoints(self, job: Job, hit: Hit) -> None:
        if hit.known >= hit.length + WORTH_A_CHECKPOINT:
            job.checkpoints |= {hit.known}  # prompts diverge here, so more may
        job.checkpoints = frozenset(map(self._aligned, job.checkpoints)) - {0}
        if job.position in job.checkpoints and not job.restoring:
            self.cache.take_checkpoint(job.slot)

    def _aligned(self, position: int) -> int:
        return position // self.granule * self.granule

    # What the step does.

    def _batch_kinds(self) -> list[Callable[[], Plan]]:
        """On a CPU, a prompt chunk would pay for the cells of every reply in its batch."""
        if self.limits.on_gpu:
            return [self._plan_mixed_batch]
        return [
            lambda: self._plan(self._batcher.decodes(self.running)),
            lambda: self._plan(self._batcher.prefills(self.running, self.waiting)),
        ]

    def _next_work(self) -> Plan:
        for _ in range(len(self._turns)):
            work = self._turns[0]()
            self._turns.rotate(-1)
            if work.restores or work.batch:
                return work
        return Plan()

    def _plan_restores(self) -> Plan:
        jobs = sorted(self.running, key=lambda job: job.due)
        jobs = [job for job in jobs if job.restoring]
        cells = sum(job.restoring.length - job.position for job in jobs if job.restoring)
        if not (jobs and self._can_go_on(cells)):
            return Plan()
        restores = self.cache.plan_restores([job.slot for job in jobs])
        return Plan(restores=list(zip(jobs, restores, strict=False)))

    def _plan_mixed_batch(self) -> Plan:
        decodes = self._batcher.decodes(self.running)
        prefills = self._batcher.prefills(self.running, self.waiting, size(decodes))
        if not self._can_go_on(size(decodes + prefills)):
            return Plan()
        has_room = self.cache.make_room(size(decodes + prefills))
        return self._plan(decodes + prefills if has_room else decodes)

    def _plan(self, batch: Batch) -> Plan:
        """Room may take several steps to make, in which the other kinds of work go on."""
        cells = size(batch)
        has_room = cells and self._can_go_on(cells) and self.cache.make_room(cells)
        return Plan(batch=batch) if has_room else Plan()

    def _can_go_on(self, cells: int) -> bool:
        """Whether that many cells can be freed. If not, a job is preempted."""
        if self.cache.could_hold(cells):
            return True
        self._pause(self._shares.newest_of_largest(self.running))
        return False

    # What came of it.

    def _update_restore(self, job: Job, restored: Restored) -> None:
        assert job.restoring
        blocks = job.restoring.blocks
        for tier, (_, end) in zip(restored.tiers, blocks, strict=False):
            if not job.stats.computed:
                job.stats.reused[tier] += end - job.position
            self.pool.extend(job.slot, job.tokens[job.position : end])
        job.restoring = replace(job.restoring, blocks=blocks[len(restored.tiers) :])
        self.cache.note_restored(job.slot, len(restored.tiers), is_complete=restored.is_complete)
        if restored.has_failed:
            self._requeue(job)
        elif restored.is_complete:
            job.restoring = None
            if not job.pending:
                self._end(job, Finished())

    def _update_run(self, job: Job, run: Run, sampled: Sampled | None) -> None:
        drafted = max(0, run.outputs - 1)
        if not (job.stats.generated and job.is_decoding):
            self._count_prefill(job, len(run.tokens) - drafted)
        self.pool.extend(job.slot, run.tokens)
        self._after_run(job, len(run.tokens))
        self._clock(job)
        if not job.stats.generated:
            self._reports.append((job, Progress(job.position - drafted)))
        if sampled is None:
            job.sampling = run
        else:
            self._update_reply(job, run, sampled)

    def _update_reply(self, job: Job, run: Run, sampled: Sampled) -> None:
        if run.outputs:
            self._add_to_reply(job, sampled, run.outputs - 1)
        is_done = not (job.tokens_left if job.max_tokens else job.pending)
        if sampled.error:
            self._end(job, sampled.error)
        elif is_done or sampled.closing.ending != "limit":
            self._end(job, sampled.closing)
        elif run.outputs and len(job.tokens) >= self.limits.context:
            self._overflow(job, sampled.closing)

    def _count_prefill(self, job: Job, tokens: int) -> None:
        if not (job.stats.truncated and job.stats.generated):  # or it is no longer the prompt
            job.stats.computed += tokens
        if job.is_background:
            self._totals.precomputed += tokens
        else:
            self._totals.computed += tokens

    def _after_run(self, job: Job, tokens: int) -> None:
        if job.position in job.checkpoints and not job.stats.generated:
            self.cache.take_checkpoint(job.slot)

    def _add_to_reply(self, job: Job, sampled: Sampled, drafted: int) -> None:
        has_slot = job in self.running
        for piece in sampled.pieces:
            job.tokens = np.concatenate([job.tokens, as_tokens([piece.token])])
            self._reports.append((job, piece))
            if self._proposer and has_slot:
                self._proposer.extend(job.slot.id, job.tokens)
        if has_slot:
            self.pool.truncate(job.slot, max(len(job.tokens) - 1, job.position - drafted))
        for counts in (job.stats, self._totals):
            counts.generated += len(sampled.pieces)
            counts.drafted += drafted
            counts.accepted += max(0, len(sampled.pieces) - 1)

    def _overflow(self, job: Job, closing: Finished) -> None:
        """Shifting KV would change results, so the recent text is computed again instead."""
        job.stats.truncated = True
        if job.keep_on_overflow is None:
            self._end(job, closing)
            return
        if job in self.running:
            self._requeue(job)
        kept = min(job.keep_on_overflow, self.limits.context * 7 // 8)
        recent = (self.limits.context - kept) // 2
        job.tokens = np.concatenate([job.tokens[:kept], job.tokens[-recent:]])
        job.checkpoints = frozenset()

    def _clock(self, job: Job) -> None:
        elapsed = self._now - (job.started or 0.0)
        if job.stats.generated:
            job.stats.reply_seconds = elapsed - job.stats.prompt_seconds
        else:
            job.stats.prompt_seconds = elapsed

    # Leaving a slot.

    def _end(self, job: Job, report: Report) -> None:
        self._clock(job)
        had_slot = job in self.running
        self.cancel(job)
        if job.pins_slot and had_slot and isinstance(report, Finished):
            self.pool.pin(job.slot, job.pins_slot)
        self._reports.append((job, report))

    def _pause(self, job: Job) -> None:
        self._totals.pauses += 1
        self._requeue(job)

    def _requeue(self, job: Job) -> None:
        self._release(job)
        self.waiting.append(job)

    def _release(self, job: Job) -> None:
        self.running.remove(job)
        self._too_large = job.restoring = None
        self.cache.release(job.slot)
        if self._proposer:
            self._proposer.forget(job.slot.id)

    def _take_reports(self) -> Reports:
        reports, self._reports = self._reports, []
        return reports
