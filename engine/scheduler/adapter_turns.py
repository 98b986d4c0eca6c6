"""llama.cpp applies adapters to a whole batch, so jobs with different ones take turns."""

from collections.abc import Sequence

from engine.protocol.adapters import Adapters
from engine.scheduler.job import Job

# A change makes llama.cpp plan its memory anew, so a turn is several batches.
TURN_SECONDS = 0.2
FEWEST_BATCHES = 2  # one of replies and one of prompts, so that neither kind is passed over
MOST_BATCHES = 16


class AdapterTurns:
    def __init__(self) -> None:
        self._line: list[Adapters] = []
        self._batches = 0
        self._seconds = 0.0

    def choose(self, running: Sequence[Job]) -> list[Job]:
        """The jobs that may go into the next batch. A new set of adapters joins at the back."""
        ready = [job for job in running if not (job.restoring or job.sampling)]
        wanted = dict.fromkeys(job.adapters for job in ready)
        line = [
            adapters for adapters in dict.fromkeys([*self._line, *wanted]) if adapters in wanted
        ]
        if line[:1] != self._line[:1]:
            self._batches, self._seconds = 0, 0.0
        elif self._batches >= (FEWEST_BATCHES if self._seconds >= TURN_SECONDS else MOST_BATCHES):
            line = line[1:] + line[:1]
            self._batches, self._seconds = 0, 0.0
        self._line = line
        return [job for job in ready if job.adapters == line[0]]

    def observe(self, seconds: float) -> None:
        self._batches += 1
        self._seconds += seconds
