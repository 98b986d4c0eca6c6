"""One slot's files. llama-server cannot delete a file, so a budget is kept by overwriting them."""

from collections.abc import Callable
from typing import NamedTuple

from gateway.backends.llama_server.records import Record
from gateway.state.index import Kind

MOST_FILES = 64


class SlotFile(NamedTuple):
    number: int
    kind: Kind
    kv_identity: str
    tenant: str
    size: int = 0
    tip: str = ""
    """The hash that a conversation's chain ends with."""

    def is_like(self, other: "SlotFile") -> bool:
        """A request that is sent again and again must not push the others' files out."""
        return self._replace(number=other.number, size=other.size) == other


class Rotation(Record):
    live: list[SlotFile] = []
    """Oldest first."""
    retired: list[SlotFile] = []
    """Out of the index a save ahead of being overwritten, so that nobody is still reading them."""

    def next_number(self, kv_identity: str, tenant: str) -> int:
        """Both are in a file's name, so only a file of the same two can be overwritten."""
        for file in self.retired:
            if (file.kv_identity, file.tenant) == (kv_identity, tenant):
                return file.number
        taken = {file.number for file in (*self.live, *self.retired)}
        return min(set(range(len(taken) + 1)) - taken)

    def add(
        self, saved: SlotFile, budget: int, is_outgrown: Callable[[SlotFile], bool]
    ) -> list[SlotFile]:
        """Returns the files that retire: the outgrown, and the oldest until the next one fits."""
        retiring = [file for file in self.live if is_outgrown(file) or file.is_like(saved)]
        self.live = [file for file in self.live if file not in retiring] + [saved]
        while len(self.live) > 1 and (self._needed() > budget or len(self.live) >= MOST_FILES):
            retiring.append(self.live.pop(0))
        self.retired = [file for file in self.retired if file.number != saved.number] + retiring
        return retiring

    def surplus(self, budget: int) -> list[SlotFile]:
        """The oldest retired files, which must be emptied. The newest has the next save's room."""
        kept = self.retired[:-1][-MOST_FILES:]
        while kept and self._needed() + sum(file.size for file in kept) > budget:
            kept = kept[1:]
        return [file for file in self.retired[:-1] if file not in kept]

    def _needed(self) -> int:
        """The live files' bytes, with room for one more as large as any of them."""
        sizes = [file.size for file in self.live]
        return sum(sizes) + max(sizes)
