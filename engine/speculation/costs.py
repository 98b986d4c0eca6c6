"""What batches cost on this machine, learned from the ones that have run."""

from collections import deque

import numpy as np

MEMORY = 0.99
REFIT_EVERY = 8
# Time that the steps so far do not pin on size counts as fixed, so larger batches get tried.
RIDGE = np.diag([0.001, 0.001, 0.1, 0.1])
FORGET_AFTER_STEPS = 1000


class DecodeCost:
    """Fits the seconds of a decode step to its size and the cells that its tokens attend to.

    A batch of one has its own term, since it runs on different kernels.
    """

    def __init__(self) -> None:
        self._moments = np.zeros((5, 5))
        self._unfitted: list[tuple[float, ...]] = []
        self._weights = [1.0, 1.0, 0.0, 0.0]
        self._steps = 0

    def predict(self, size: int, attended: int) -> float:
        alone, together, per_token, per_cell = self._weights
        seconds = (alone if size == 1 else together) + per_token * size + per_cell * attended / 1000
        return max(seconds, 1e-6)

    def observe(self, size: int, attended: int, seconds: float) -> None:
        if self._steps > REFIT_EVERY:
            seconds = min(seconds, 3 * self.predict(size, attended) + 1e-3)  # a hiccup is no trend
        self._unfitted.append((size == 1, size > 1, size, attended / 1000, seconds))
        self._steps += 1
        if self._steps % REFIT_EVERY == 0 or self._steps < REFIT_EVERY:
            self._refit()

    def _refit(self) -> None:
        rows, self._unfitted = np.array(self._unfitted), []
        self._moments = MEMORY ** len(rows) * self._moments + rows.T @ rows
        weights = np.linalg.solve(self._moments[:4, :4] + RIDGE, self._moments[:4, 4])
        self._weights = weights.tolist()


class SizeCosts:
    """The seconds of a GPU's decode step at each size: flat, with cliffs that no line would fit."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._last_seen: dict[int, int] = {}
        self._last_sizes = deque([0], maxlen=3)
        self._steps = 0

    def predict(self, size: int) -> float:
        """A size that has not been seen lately looks cheap, so it gets tried."""
        if smaller := [known for known in self._seconds if known <= size]:
            return self._seconds[max(smaller)]
        return 0.9 * min(self._seconds.values(), default=1.0)

    def observe(self, size: int, seconds: float) -> None:
        self._steps += 1
        self._last_sizes.append(size)
        if len(set(self._last_sizes)) > 1:
            return  # the first two steps of a size pay for its graph
        before = self._seconds.get(size, seconds)
        self._seconds[size] = min(seconds, 1.05 * before)  # a hiccup is no trend
        self._last_seen[size] = self._steps
        for known in list(self._seconds):
            if self._steps - self._last_seen[known] > FORGET_AFTER_STEPS:
                del self._seconds[known]
