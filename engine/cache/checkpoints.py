"""Which of a stateful model's checkpoints RAM should keep, as they all take room from blocks."""

from collections import deque
from dataclasses import dataclass, field

from engine.cache.pool import Slot
from engine.cache.stores.catalog import Entry
from engine.cache.stores.ram import RamStore
from engine.protocol.blocks import BLOCK_TOKENS, chain

MOST_OPENINGS = 256


@dataclass
class _Request:
    is_cold: bool
    is_verbatim: bool
    """It began where another had ended, so its client sends replies back unchanged."""
    known: int
    """Where its prompt left what had been seen before."""
    taken: list[Entry] = field(default_factory=list)


class CheckpointRanking:
    def __init__(self, ram: RamStore) -> None:
        self._ram = ram
        self._requests: dict[Slot, _Request] = {}
        self._openings = deque[Entry](maxlen=MOST_OPENINGS)
        """Checkpoints that may end a system prompt. They live as long as the blocks before them."""

    def note_started(
        self, slot: Slot, checkpoint: Entry | None, known: int, *, is_continued: bool
    ) -> None:
        is_verbatim = self._ram.is_last_state(checkpoint) if checkpoint else is_continued
        if (before := self._requests.get(slot)) and is_verbatim:
            self._demote_passed(before)
        is_cold = not (checkpoint or len(slot.tokens))
        self._requests[slot] = _Request(is_cold, is_verbatim, known)

    def note_taken(self, slot: Slot, checkpoint: Entry) -> None:
        request = self._requests[slot]
        if request.is_cold and len(request.taken) == 1 and request.taken[0] not in self._openings:
            self._openings.append(request.taken[0])
        request.taken.append(checkpoint)

    def note_leaving(self, slot: Slot) -> None:
        """A reply that comes back changed needs the checkpoint where it began."""
        self.refresh_openings(slot)
        if not (request := self._requests.pop(slot, None)):
            return
        self._demote_passed(request)
        if not request.is_verbatim:
            self._ram.touch([last.key for last in request.taken[-1:]], len(slot.tokens))

    def refresh_openings(self, slot: Slot) -> None:
        if not (slot.root and (openings := [o for o in self._openings if o.root == slot.root])):
            return
        tokens = slot.tokens[: max(opening.end for opening in openings)]
        parents = [slot.root, *chain(slot.root, tokens)]
        passed = [
            opening.key
            for opening in openings
            if opening.end <= len(tokens)
            and opening.parent == parents[opening.start // BLOCK_TOKENS]
            and opening.content == tokens[opening.start : opening.end].tobytes()
        ]
        self._ram.touch(passed, len(slot.tokens))

    def _demote_passed(self, request: _Request) -> None:
        """One that is twice as far as the one before it may end a document that others share."""
        kept = 0
        for checkpoint in request.taken:
            is_likely = checkpoint.end >= 2 * kept or checkpoint.end == request.known
            if not request.is_verbatim and (is_likely or checkpoint is request.taken[-1]):
                kept = checkpoint.end
            else:
                self._ram.demote(checkpoint)
