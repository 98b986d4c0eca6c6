"""Tells a hung thread from one whose step is merely long."""

import sys
import threading
import time
from collections.abc import Callable
from functools import partial

# Looks, a second apart, at a thread that gets no processor time. A GPU may be computing meanwhile.
BLOCKED_LOOKS = 30
BLOCKED_LOOKS_ON_GPU = 120
# Between two looks. Polling takes less, and paging a model in from a slow disk takes more.
WORKING_SECONDS = 0.001
SPINNING_SECONDS = 600.0  # of processor time, where a step is planned to take one second
TIMES_THE_LONGEST_STEP = 20


class Pulse:
    """Written by the watched thread."""

    def __init__(self) -> None:
        self.beats = 0
        self.is_idle = True

    def beat(self) -> None:
        self.beats += 1
        self.is_idle = False


def processor_clock() -> Callable[[], float]:
    """The calling thread's, for any thread to read. macOS has only the whole process's."""
    if sys.platform == "linux":
        return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))
    return lambda: time.process_time() - time.thread_time()


class Watchdog:
    """Counts its own looks and processor time, neither of which passes in a stopped process."""

    def __init__(
        self,
        pulse: Pulse,
        clock: Callable[[], float],
        *,
        on_gpu: bool,
        spinning_seconds: float = SPINNING_SECONDS,
    ) -> None:
        self._pulse = pulse
        self._clock = clock
        self._most_blocked = BLOCKED_LOOKS_ON_GPU if on_gpu else BLOCKED_LOOKS
        self._most_spent = spinning_seconds
        self._beats, self._used = pulse.beats, clock()
        self._blocked, self._spent = 0, 0.0

    def finds_it_hung(self) -> bool:
        """To be called once a second."""
        beats, used = self._pulse.beats, self._clock()
        if self._pulse.is_idle or beats != self._beats:
            self._most_blocked = max(self._most_blocked, TIMES_THE_LONGEST_STEP * self._blocked)
            self._most_spent = max(self._most_spent, TIMES_THE_LONGEST_STEP * self._spent)
            self._blocked, self._spent = 0, 0.0
        else:
            self._blocked = 0 if used - self._used > WORKING_SECONDS else self._blocked + 1
            self._spent += used - self._used
        self._beats, self._used = beats, used
        return self._blocked >= self._most_blocked or self._spent >= self._most_spent
