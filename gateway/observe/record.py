"""What is kept of a finished request. There is no prompt text in it, and no key."""

from dataclasses import dataclass, field


@dataclass
class Record:
    id: str
    time: float
    """When it ended, in seconds since the epoch."""
    key: str
    """The key's name."""
    route: str
    status: int
    seconds: float
    model: str = ""
    backend: str = ""
    slot: int | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reused: dict[str, int] = field(default_factory=dict)
    """The cached tokens by tier: `pool`, `ram`, `disk`, `file` or `upstream`."""
    computed_tokens: int = 0
    generated_tokens: int = 0
    predicted_tokens: int = 0
    """The cached tokens that the index led the planner to expect."""
    cause: str | None = None
    changed: str | None = None
    reason: str | None = None
    lost_tokens: int = 0
    lost_seconds: float = 0.0
    saved_seconds: float = 0.0
    rewrites: tuple[str, ...] = ()
    dropped_messages: int = 0
