"""What a job's requester is told along the way."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from engine.protocol.errors import RequestError

Ending = Literal["eos", "word", "limit"]


class Progress(NamedTuple):
    processed: int


class Logprobs(NamedTuple):
    """The model's own, before any bias, grammar or sampler, unless asked for after them."""

    token: int
    logprob: float
    rivals: Sequence[int]
    """Likeliest first. In arrays, since a list of pairs takes 15 times the memory."""
    rival_logprobs: Sequence[float]

    @property
    def alternatives(self) -> list[tuple[int, float]]:
        return list(zip(self.rivals, self.rival_logprobs, strict=True))


class Piece(NamedTuple):
    token: int
    text: str
    logprobs: Logprobs | None


class Finished(NamedTuple):
    ending: Ending = "limit"
    text: str = ""
    """What was held back, since it might have become a stop string."""
    stop_word: str | None = None


Report = Progress | Piece | Finished | RequestError
