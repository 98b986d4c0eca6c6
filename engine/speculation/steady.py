"""Draft lengths for a GPU, where a batch of a new size costs far more than a few extra tokens.

llama.cpp replays one recorded graph for as long as the batch keeps its size. A change means
building and recording another, which takes about as long as a whole step. So the size is held,
with filler if need be, until a different one would have saved that much.
"""

from collections.abc import Sequence

from engine.speculation.costs import SizeCosts
from engine.speculation.ngrams import Draftable, Drafter

SIZES = (2, 4, 8, 16, 32, 64)
STEPS_PER_CHANGE = 1.0


class SteadyDrafts:
    def __init__(self, drafter: Drafter) -> None:
        self.costs = SizeCosts()
        self._drafter = drafter
        self._size = 0
        self._savings: dict[int, float] = {}

    def lengths(self, replies: Sequence[Draftable], room: int) -> list[int]:
        options = self._drafter.options(replies)
        plain = len(replies)
        lengths = [0] * plain
        if not options and self._size <= plain:
            return lengths
        # The tokens to expect from a step of each size, and its seconds.
        outlook = {
            size: (
                plain + sum(chance for chance, _ in options[: size - plain]),
                self.costs.predict(size),
            )
            for size in (plain, *(size for size in SIZES if plain < size <= plain + room))
        }
        spare = self._choose(outlook, plain) - plain
        for _, sequence in options[:spare]:
            lengths[sequence] += 1
        for sequence, reply in enumerate(replies):
            lengths[sequence] += min(spare - sum(lengths), reply.most - lengths[sequence])
        return lengths

    def _choose(self, outlook: dict[int, tuple[float, float]], plain: int) -> int:
        current = self._size if self._size in outlook else plain
        tokens_now, seconds_now = outlook[current]
        self._savings = {
            size: max(0, self._savings.get(size, 0) + tokens * seconds_now / tokens_now - seconds)
            for size, (tokens, seconds) in outlook.items()
        }
        best = max(self._savings, key=self._savings.__getitem__)  # the smallest among equals
        if self._savings[best] > STEPS_PER_CHANGE * outlook[plain][1]:
            current, self._savings = best, {}
        self._size = current if current > plain else 0
        return current
