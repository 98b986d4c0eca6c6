"""One slot's files. llama-server cannot delete a file, so a budget is kept by reusing names."""

from collections.abc import Callable
from typing import NamedTuple

from pydantic import BaseModel

MOST_FILES = 64


class SlotFile(NamedTuple):
    number: int
    place: str
    size: int
    tip: str = ""
    """The hash that a conversation's chain ends with."""


class Ring(BaseModel):
    live: list[SlotFile] = []
    """Oldest first."""
    retired: list[SlotFile] = []
    """Out of the index a save ahead of being overwritten, so that nobody is still reading them."""

    def next_number(self) -> int:
        if self.retired:
            return self.retired[0].number
        return min(set(range(len(self.live) + 1)) - {file.number for file in self.live})

    def add(
        self, saved: SlotFile, budget: int, is_outgrown: Callable[[SlotFile], bool]
    ) -> list[SlotFile]:
        """Returns the files that retire: the outgrown, and the oldest until the next one fits."""
        retiring = [file for file in self.live if is_outgrown(file)]
        self.live = [file for file in self.live if file not in retiring] + [saved]
        while len(self.live) > 1 and (self._needed() > budget or len(self.live) >= MOST_FILES):
            retiring.append(self.live.pop(0))
        self.retired = [file for file in self.retired if file.number != saved.number] + retiring
        return retiring

    def take_surplus(self, budget: int) -> list[SlotFile]:
        """Retired files that the budget has no room for. The caller must empty them."""
        surplus = []
        while self.retired[1:] and self._needed() + sum(f.size for f in self.retired[1:]) > budget:
            surplus.append(self.retired.pop(1))
        return surplus

    def _needed(self) -> int:
        """The live files' bytes, with room for one more as large as any of them."""
        sizes = [file.size for file in self.live]
        return sum(sizes) + max(sizes)
