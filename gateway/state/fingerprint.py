"""A request as the index knows it."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.protocol.blocks import BLOCK_TOKENS, Chain


@dataclass(frozen=True)
class Fingerprint:
    blocks: Chain
    tokens: int
    """The prompt's length, which may be an estimate."""
    marks: Sequence[int] = ()
    """For the last few of `blocks`, the tokens that a match up to there stands for."""
    home: tuple[str | None, int] = (None, 0)
    """The worker that answered the turn before, and the tokens to the end of its reply."""

    def tokens_in(self, matched: int) -> int:
        into_marks = matched - (len(self.blocks) - len(self.marks))
        return min(
            self.tokens, self.marks[into_marks - 1] if into_marks > 0 else matched * BLOCK_TOKENS
        )

    def is_own(self, matched: int) -> bool:
        """Whether a match that long can only be an earlier request of this very conversation."""
        return matched > len(self.blocks) - len(self.marks)


NO_FINGERPRINT = Fingerprint([], 0)
