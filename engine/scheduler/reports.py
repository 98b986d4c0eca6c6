"""What a job's requester is told along the way."""

from typing import Literal, NamedTuple

from engine.protocol.errors import RequestError

Ending = Literal["eos", "word", "limit"]


class Progress(NamedTuple):
    processed: int


class Logprobs(NamedTuple):
    """The model's own, before any bias, grammar or sampler, unless asked for after them."""

    token: int
    logprob: float
    alternatives: list[tuple[int, float]]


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
