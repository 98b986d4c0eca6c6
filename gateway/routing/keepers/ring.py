"""One slot's files. llama-server cannot delete a file, so a budget is kept by reusing names."""

from typing import NamedTuple

from pydantic import BaseModel

MOST_FILES = 64


class SlotFile(NamedTuple):
    number: int
    place: str
    size: int


class Ring(BaseModel):
    live: list[SlotFile] = []
    """Oldest first."""
    retired: list[SlotFile] = []
    """Out of the index a save ahead of being overwritten, so that nobody is still reading them."""

    def next_number(self) -> int:
        if self.retired:
            return self.retired[0].number
        return min(set(range(len(self.live) + 1)) - {file.number for file in self.live})

    def add(self, saved: SlotFile, budget: int) -> list[SlotFile]:
        """Returns the files that retire, to leave room for one more as large as any so far."""
        self.retired = [file for file in self.retired if file.number != saved.number]
        self.live.append(saved)
        retiring = []
        while len(self.live) > 1:
            sizes = [file.size for file in self.live]
            if sum(sizes) + max(sizes) <= budget and len(sizes) < MOST_FILES:
                break
            retiring.append(self.live.pop(0))
        self.retired += retiring
        return retiring

    def take_surplus(self) -> list[SlotFile]:
        """Retired files that the next save will not overwrite. The caller must empty them."""
        surplus, self.retired = self.retired[1:], self.retired[:1]
        return surplus
