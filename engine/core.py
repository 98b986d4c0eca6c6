"""The jobs of one llama.cpp context, advanced together. Start at `EngineCore.step`."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from engine.cache.mover import KvMover
from engine.llama.adapters import LoraAdapter
from engine.llama.context import Context, LlamaError
from engine.protocol.adapters import Adapters
from engine.protocol.errors import RequestError
from engine.sampling.desk import SamplingDesk
from engine.sampling.reply import Reply
from engine.scheduler.job import Job
from engine.scheduler.plan import Plan, Reports, Results
from engine.scheduler.reports import Finished, Report
from engine.scheduler.scheduler import Scheduler

RESTORE_SECONDS_PER_STEP = 0.05


class Task(NamedTuple):
    """A job, with the two things that the scheduler never sees."""

    job: Job
    reply: Reply | None = None
    report: Callable[[Job, Report], None] = lambda job, report: None


class EngineCore:
    def __init__(
        self,
        scheduler: Scheduler,
        context: Context,
        mover: KvMover,
        weights_of: Callable[[Adapters], Sequence[tuple[LoraAdapter, float]]],
    ) -> None:
        self.scheduler = scheduler
        self.context = context
        self.is_stalled = False
        """The last step found nothing to do."""
        self._mover = mover
        self._desk = SamplingDesk(scheduler.running)
        self._weights_of = weights_of
        self._tasks: dict[Job, Task] = {}
        self._unsent: Reports = []

    def add(self, task: Task) -> None:
        self._tasks[task.job] = task
        self.scheduler.add(task.job)

    def cancel(self, job: Job) -> None:
        self._tasks.pop(job, None)
        self._desk.forget(job)
        self.scheduler.cancel(job)
        self._send()

    def step(self, *, may_wait: bool = True) -> None:
        """With `may_wait`, a step that has nothing to do gives the samplers a moment."""
        if self.scheduler.waiting:  # looking a job up can take long
            self._send()
        plan = self.scheduler.schedule(time.perf_counter())
        self._send(plan.reports)
        results = self._execute(plan)
        self._unsent = self.scheduler.update(plan, results, time.perf_counter())
        self.is_stalled = not (plan.batch or plan.restores or plan.operations)
        for job, sampled in self._desk.collect(may_wait=may_wait and self.is_stalled):
            self._unsent += self.scheduler.resume(job, sampled, time.perf_counter())
        # A GPU would idle while the HTTP thread wrote, so reports wait until it has work again.
        if not (self.scheduler.limits.on_gpu and self.scheduler.running):
            self._send()

    def save_idle_slots(self) -> Iterator[None]:
        """Between steps, with no job running. Yields after each block, and may be abandoned."""
        for _ in self.scheduler.cache.saver.write_all():
            for operation in self.scheduler.pool.take_operations():
                self._mover.apply(operation)
            yield

    def stop(self) -> None:
        for job in list(self._tasks):
            self.cancel(job)
        self.step()

    def _execute(self, plan: Plan) -> Results:
        for operation in plan.operations:
            self._mover.apply(operation)
        started = time.perf_counter()
        if not plan.batch:
            deadline = started + RESTORE_SECONDS_PER_STEP
            return Results([self._mover.restore(restore, deadline) for _, restore in plan.restores])
        first_job, _ = plan.batch[0]
        self.context.use_adapters(self._weights_of(first_job.adapters))
        try:
            rows = iter(self.context.decode([run for _, run in plan.batch]))
        except LlamaError as error:
            return Results(failure=RequestError(f"Inference failed: {error}", status=500))
        seconds = time.perf_counter() - started
        computed = [
            (job, self._tasks[job].reply, run, [next(rows) for _ in range(run.outputs)])
            for job, run in plan.batch
        ]
        return Results(sampled=self._desk.sample(computed, seconds), seconds=seconds)

    def _send(self, reports: Sequence[tuple[Job, Report]] = ()) -> None:
        for job, report in (*self._unsent, *reports):
            if task := self._tasks.get(job):
                task.report(job, report)
                if isinstance(report, Finished | RequestError):
                    del self._tasks[job]
                    self._desk.forget(job)
        self._unsent = []
