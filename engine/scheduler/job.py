"""One prompt's way through the engine. Once a job is made, only `Scheduler` changes it."""

from collections import Counter
from dataclasses import dataclass, field, replace

from engine.cache.pool import Slot
from engine.cache.prefixes import Hit
from engine.protocol.adapters import Adapters
from engine.protocol.blocks import BlockHash
from engine.protocol.tokens import Run, Tokens


@dataclass
class JobStats:
    prompt: int
    computed: int = 0  # prompt tokens, and any that had to be computed again after preemption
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


@dataclass(eq=False)
class Job:
    root: BlockHash
    prompt: Tokens
    max_tokens: int = 0
    """With none, the job only puts its prompt into the cache."""
    adapters: Adapters = ()
    choice: int = 0
    user: str = ""
    """The worker is shared equally among users."""
    may_reuse: bool = True
    has_reader: bool = False
    is_deterministic: bool = False
    is_background: bool = False
    is_cut: bool = False
    """The prompt was shortened to fit the context."""
    pins_slot: str = ""
    keep_on_overflow: int | None = None
    """Go on past the context limit, keeping this many leading tokens."""
    checkpoints: frozenset[int] = frozenset()

    due: int = field(init=False, default=0)
    slot: Slot = field(init=False)
    restoring: Hit | None = field(init=False, default=None)
    """What is still to be loaded from the tiers."""
    awaits: tuple["Job", int] | None = field(init=False, default=None)
    started: float | None = field(init=False, default=None)
    turn_began: int = field(init=False, default=0)
    """How many tokens it had generated when it last got a slot."""
    sampling: Run | None = field(init=False, default=None)
    """Computed, and still being sampled. The job sits out the steps until then."""

    def __post_init__(self) -> None:
        self.tokens = self.prompt
        """The prompt, and then each token of the reply."""
        self.stats = JobStats(len(self.prompt), truncated=self.is_cut)

    @property
    def position(self) -> int:
        return len(self.slot.tokens)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.position

    @property
    def reusable(self) -> Tokens:
        """A reply needs the last token's logits, so that one is always computed."""
        return self.tokens[:-1] if self.max_tokens else self.tokens

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - self.stats.generated

    @property
    def is_decoding(self) -> bool:
        return self.pending == 1 and self.max_tokens > 0 and not self.restoring

    @property
    def until_checkpoint(self) -> int:
        """How many tokens may be computed before the next checkpoint has to be taken."""
        ahead = (position for position in self.checkpoints if position > self.position)
        return min(self.pending, min(ahead, default=len(self.tokens)) - self.position)

    def run(self, length: int) -> Run:
        """The next tokens of the prompt."""
        outputs = int(length == self.pending and self.max_tokens > 0)
        return Run(self.slot.id, self.position, self.tokens[self.position :][:length], outputs)
