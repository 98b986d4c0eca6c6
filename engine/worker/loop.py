"""The decode thread. It alone touches the contexts and the cache, so nothing needs a lock."""

import queue
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from engine.cache.tiers import Tiers
from engine.core import EngineCore, Task
from engine.llama.context import LlamaError
from engine.protocol.errors import RequestError
from engine.scheduler.job import Job
from engine.worker.watchdog import Pulse

QUIET_SECONDS = 0.2  # idle work waits this long, since an agent's next step may be on its way
MAX_BACKGROUND_JOBS = 64


class DecodeLoop:
    """`submit`, `cancel` and `stop` are for other threads. They take effect between two steps."""

    def __init__(
        self, core: EngineCore, tiers: Tiers, open_deterministic: Callable[[Job], EngineCore]
    ) -> None:
        self.core = core
        self.seconds_busy = 0.0
        self.seconds_computing = 0.0
        self.pulse = Pulse()
        self._tiers = tiers
        self._open_deterministic = open_deterministic
        self._inbox = queue.SimpleQueue[Callable[[], None]]()
        self._background = deque[Task](maxlen=MAX_BACKGROUND_JOBS)
        self._deterministic_tasks: list[Task] = []
        self._deterministic: EngineCore | None = None
        self._last_user = ""
        self._is_stopping = False

    def submit(self, tasks: list[Task]) -> None:
        self._inbox.put(partial(self._add, tasks))

    def cancel(self, jobs: list[Job]) -> None:
        self._inbox.put(partial(self._remove, jobs))

    def stop(self) -> None:
        """Have `run` save the cache and return."""
        self._inbox.put(partial(setattr, self, "_is_stopping", True))

    def run(self) -> None:
        while not self._is_stopping:
            if self.core.scheduler.is_busy or self._deterministic or self._deterministic_tasks:
                self._step(self.core)
                self._step_deterministic()
                self._receive(timeout=0)
            elif not self._receive(QUIET_SECONDS):
                self._use_quiet_spell()
        self._save_everything()

    def _receive(self, timeout: float | None) -> bool:
        try:
            self.pulse.is_idle = True
            message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return False
        finally:
            self.pulse.beat()
        message()
        while not self._inbox.empty():
            self._inbox.get()()
        return True

    def _add(self, tasks: list[Task]) -> None:
        for task in tasks:
            if task.job.is_background:
                self._background.append(task)
            elif task.job.is_deterministic:
                self._deterministic_tasks.append(task)
            else:
                self.core.add(task)

    def _remove(self, jobs: list[Job]) -> None:
        gone = set(jobs)
        self._deterministic_tasks = [t for t in self._deterministic_tasks if t.job not in gone]
        for core in filter(None, (self.core, self._deterministic)):
            for job in jobs:
                core.cancel(job)

    def _step(self, core: EngineCore) -> None:
        started, before = time.perf_counter(), core.context.seconds_computing
        other = self._deterministic if core is self.core else self.core
        core.step(may_wait=not other or other.is_stalled)
        self.pulse.beat()
        self.seconds_computing += core.context.seconds_computing - before
        self.seconds_busy += time.perf_counter() - started

    def _step_deterministic(self) -> None:
        if not self._deterministic and self._deterministic_tasks:
            task = self._next_deterministic()
            try:
                self._deterministic = self._open_deterministic(task.job)
            except LlamaError as error:
                message = f"There is no memory for a deterministic request of this size: {error}"
                task.report(task.job, RequestError(message, param="deterministic", status=503))
                return
            self._deterministic.add(task)
        if core := self._deterministic:
            self._step(core)
            if not core.scheduler.is_busy:
                core.context.close()
                self._deterministic = None

    def _next_deterministic(self) -> Task:
        """Users take turns: whoever had the last one goes to the back."""
        self._deterministic_tasks.sort(key=lambda task: task.job.user == self._last_user)
        task = self._deterministic_tasks.pop(0)
        self._last_user = task.job.user
        return task

    def _use_quiet_spell(self) -> None:
        """Save new blocks, then start the background jobs, or else sleep. Any message ends it."""
        for _ in self.core.save_idle_slots():
            self.pulse.beat()
            if not self._inbox.empty():
                return
        if not self._background:
            self._receive(timeout=None)
        while self._background and self._inbox.empty() and not self.core.scheduler.is_busy:
            self.core.add(self._background.pop())
            self._step(self.core)  # which drops it at once if it is cached by now

    def _save_everything(self) -> None:
        for core in filter(None, (self.core, self._deterministic)):
            core.stop()
        if any(store.shared_as for store in self._tiers.stores):
            for _ in self.core.save_idle_slots():
                pass
        for store in self._tiers.stores:
            store.close()
