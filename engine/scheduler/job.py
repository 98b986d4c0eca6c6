"""One prompt's way through the engine, and what it reports along the way."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from engine.cache.pool import Slot
from engine.llama.context import Run
from engine.protocol.blocks import BlockHash
from engine.protocol.errors import RequestError
from engine.protocol.tokens import Tokens
from engine.sampling.reply import Ending, Piece, Reply
from engine.speculation.ngrams import Guess


@dataclass
class JobStats:
    prompt: int
    computed: int = 0  # prompt tokens, and any that had to be computed again after a pause
    reused: Counter[str] = field(default_factory=Counter)  # by tier
    known: int = 0  # prompt tokens seen before, whether or not they could be reused
    generated: int = 0
    drafted: int = 0
    accepted: int = 0
    slot: int = -1
    truncated: bool = False
    prompt_seconds: float = 0.0
    reply_seconds: float = 0.0

    @property
    def cached(self) -> int:
        return max(0, self.prompt - self.computed)

    def plus(self, other: "JobStats") -> "JobStats":
        """The usage of two prompts that ran side by side."""
        counts = ("prompt", "computed", "reused", "known", "generated", "drafted", "accepted")
        return replace(
            self, **{name: getattr(self, name) + getattr(other, name) for name in counts}
        )


class Progress(NamedTuple):
    processed: int


class Finished(NamedTuple):
    ending: Ending
    text: str
    stop_word: str | None


Report = Progress | Piece | Finished | RequestError


@dataclass(eq=False)
class Job:
    root: BlockHash
    tokens: Tokens
    """The prompt, and then each token of the reply."""
    reply: Reply | None = None
    """Without one, the job only puts its prompt into the cache."""
    max_tokens: int = 0
    report: Callable[["Job", Report], None] = lambda job, report: None
    choice: int = 0
    may_reuse: bool = True
    has_reader: bool = False
    is_deterministic: bool = False
    is_background: bool = False
    pins_slot: bool = False
    keep_on_overflow: int | None = None
    """Go on past the context limit, keeping this many leading tokens."""
    checkpoints: set[int] = field(default_factory=set)
    is_cancelled: bool = False
    """The one field that another thread may set."""

    # The rest belongs to the lane.
    due: int = 0
    slot: Slot = field(init=False)
    restoring: Iterator[None] | None = None
    awaits: tuple["Job", int] | None = None
    guess: Guess | None = None
    started: float | None = None

    def __post_init__(self) -> None:
        self.prompt = self.tokens
        self.stats = JobStats(len(self.tokens))

    @property
    def position(self) -> int:
        return len(self.slot.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.position

    @property
    def reusable(self) -> Tokens:
        """A reply needs the last token's logits, so that one is always computed."""
        return self.tokens[:-1] if self.reply else self.tokens

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - self.stats.generated

    @property
    def is_decoding(self) -> bool:
        return self.pending == 1 and self.reply is not None and not self.restoring

    @property
    def until_checkpoint(self) -> int:
        """How many tokens may be computed before the next checkpoint has to be taken."""
        ahead = (position for position in self.checkpoints if position > self.position)
        return min(self.pending, min(ahead, default=len(self.tokens)) - self.position)

    def run(self, length: int) -> Run:
        """The next tokens of the prompt."""
        outputs = int(length == self.pending and self.reply is not None)
        return Run(self.slot.id, self.position, self.tokens[self.position :][:length], outputs)

    def clock(self) -> None:
        """Bring the timings up to now."""
        elapsed = time.perf_counter() - (self.started or 0.0)
        if self.stats.generated:
            self.stats.reply_seconds = elapsed - self.stats.prompt_seconds
        else:
            self.stats.prompt_seconds = elapsed
