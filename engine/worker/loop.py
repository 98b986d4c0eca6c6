"""The engine's thread. It alone touches the contexts and the cache, so nothing needs a lock."""

import queue
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from engine.cache.tiers import Tiers
from engine.core import Lane
from engine.llama.context import LlamaError
from engine.protocol.errors import RequestError
from engine.scheduler.deterministic import DeterministicLane
from engine.scheduler.job import Job

QUIET_SECONDS = 0.2  # idle work waits this long, since an agent's next step may be on its way
MAX_ERRANDS = 64

Errand = Callable[[], Job | None]
"""Makes a background job, if it is still worth one."""


@dataclass(frozen=True)
class _Stop:
    pass


class DecodeLoop:
    def __init__(
        self, lane: Lane, tiers: Tiers, open_deterministic: Callable[[Job], DeterministicLane]
    ) -> None:
        self.lane = lane
        self.seconds_busy = 0.0
        self.seconds_computing = 0.0
        self._tiers = tiers
        self._open_deterministic = open_deterministic
        self._inbox: queue.SimpleQueue[list[Job] | Errand | _Stop] = queue.SimpleQueue()
        self._errands: deque[Errand] = deque(maxlen=MAX_ERRANDS)
        self._deterministic_jobs: deque[Job] = deque()
        self._deterministic: DeterministicLane | None = None
        self._is_stopping = False

    def submit(self, jobs: list[Job]) -> None:
        self._inbox.put(jobs)

    def when_idle(self, errand: Errand) -> None:
        self._inbox.put(errand)

    def stop(self) -> None:
        """Have `run` save the cache and return."""
        self._inbox.put(_Stop())

    def run(self) -> None:
        while not self._is_stopping:
            if self.lane.is_busy or self._deterministic or self._deterministic_jobs:
                started = time.perf_counter()
                self._step(self.lane)
                self._step_deterministic()
                self.seconds_busy += time.perf_counter() - started
                self._receive(timeout=0)
            elif not self._receive(QUIET_SECONDS):
                self._use_quiet_spell()
        self._save_everything()

    def _receive(self, timeout: float | None) -> bool:
        received = False
        while True:
            try:
                message = self._inbox.get(block=not received and timeout != 0, timeout=timeout)
            except queue.Empty:
                return received
            received = True
            if isinstance(message, _Stop):
                self._is_stopping = True
            elif isinstance(message, list):
                for job in message:
                    (
                        self._deterministic_jobs.append
                        if job.is_deterministic
                        else self.lane.jobs.add
                    )(job)
            else:
                self._errands.append(message)

    def _step(self, lane: Lane) -> None:
        before = lane.context.seconds_computing
        lane.step()
        self.seconds_computing += lane.context.seconds_computing - before

    def _step_deterministic(self) -> None:
        if not self._deterministic and self._deterministic_jobs:
            job = self._deterministic_jobs.popleft()
            if job.is_cancelled:
                return
            try:
                self._deterministic = self._open_deterministic(job)
            except LlamaError as error:
                message = f"There is no memory for a deterministic request of this size: {error}"
                job.report(job, RequestError(message, param="deterministic", status=503))
                return
            self._deterministic.jobs.add(job)
        if lane := self._deterministic:
            self._step(lane)
            if not lane.is_busy:
                lane.context.close()
                self._deterministic = None

    def _use_quiet_spell(self) -> None:
        """Save new blocks, then run one errand, or else sleep. Gives way to any message."""
        cache = self.lane.cache
        for slot in cache.pool.slots:
            for _ in cache.save(slot):
                if not self._inbox.empty():
                    return
        while self._errands and self._inbox.empty():
            if job := self._errands.pop()():
                self.lane.jobs.add(job)
                return
        self._receive(timeout=None)

    def _save_everything(self) -> None:
        for lane in filter(None, (self.lane, self._deterministic)):
            for job in list(lane.jobs.running):
                lane.jobs.release(job)
        if self._tiers.disk:
            for slot in sorted(self.lane.cache.pool.slots, key=lambda slot: slot.last_used):
                self.lane.cache.save_now(slot)
        self._tiers.close()
