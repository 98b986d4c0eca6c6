"""What a backend says that a request cost, whichever shape it said it in."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from engine.protocol.errors import Json


@dataclass
class Usage:
    prompt: int = 0
    cached: int = 0
    generated: int = 0
    prompt_seconds: float = 0.0
    reply_seconds: float = 0.0
    tiers: Counter[str] = field(default_factory=Counter)
    """Where a worker found the cached tokens."""
    known: int = 0
    """The tokens that a worker had seen before, even if it could not resume there."""
    slot: int | None = None
    has_thought: bool = False
    is_reported: bool = False
    has_run_on: bool = False
    """The gateway ended the reply, so the backend has generated some more than is counted."""

    @property
    def computed(self) -> int:
        return self.prompt - self.cached

    def read(self, result: Json, primed: int = 0) -> bool:
        """Count a final chunk or a whole reply, correcting it in place. False for any other.

        The backend calls the `primed` tokens cached, though they were computed for this request.
        """
        match result:
            case {"choices": [{"delta": dict(said)} | {"message": dict(said)}, *_]}:
                self.has_thought |= bool(said.get("reasoning_content"))
        usage, timings = _object(result.get("usage")), _object(result.get("timings"))
        if not (usage or (result.get("stop") is True and timings)):
            return False
        details = _object(usage.get("prompt_tokens_details"))
        reported = _count(details.get("cached_tokens", timings.get("cache_n")))
        prompt = _count(usage.get("prompt_tokens")) or reported + _count(timings.get("prompt_n"))
        cached = min(prompt, max(0, reported - (0 if self.is_reported else primed)))
        if usage and "completion_tokens" in usage:
            usage["prompt_tokens_details"] = details | {"cached_tokens": cached}
        if timings and cached != reported:
            timings |= {"cache_n": cached, "prompt_n": prompt - cached}

        ours = _object(timings.get("warmslot"))
        self.prompt += prompt
        self.cached += cached
        self.generated += _count(usage.get("completion_tokens", timings.get("predicted_n")))
        self.prompt_seconds = max(self.prompt_seconds, _number(timings.get("prompt_ms")) / 1000)
        self.reply_seconds = max(self.reply_seconds, _number(timings.get("predicted_ms")) / 1000)
        self.tiers.update({tier: _count(n) for tier, n in _object(ours.get("reused")).items()})
        self.known += _count(ours.get("known"))
        self.slot = slot if isinstance(slot := ours.get("slot"), int) else self.slot
        self.is_reported = True
        return True


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _number(value: Any) -> float:
    return value if isinstance(value, int | float) and 0 <= value < 2**31 else 0


def _count(value: Any) -> int:
    return int(_number(value))
