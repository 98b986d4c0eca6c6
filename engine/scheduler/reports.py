"""What a job's requester is told along the way."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.protocol.errors import RequestError
from engine.protocol.tokens import Tokens

Ending = Literal["eos", "word", "limit"]


class Progress(NamedTuple):
    processed: int


class Logprobs(NamedTuple):
    """The model's own, before any bias, grammar or sampler, unless asked for after them."""

    token: int
    logprob: float
    rivals: Tokens
    """Likeliest first. As Python objects, they would take 15 times the memory."""
    rival_logprobs: NDArray[np.float32]

    @property
    def alternatives(self) -> list[tuple[int, float]]:
        return list(zip(self.rivals.tolist(), self.rival_logprobs.tolist(), strict=True))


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
