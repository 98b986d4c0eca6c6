"""Says why a prompt's tokens had to be computed."""

from dataclasses import dataclass

from engine.protocol.blocks import BLOCK_TOKENS
from gateway.backends.attempt import Attempt
from gateway.observe.history import THINKING_REMOVED, History
from gateway.request.conversation import Outline

NEW_TEXT = "new_text"
FIRST_SEEN = "first_seen"
EVICTED = "evicted"
PLACED_ELSEWHERE = "placed_elsewhere"
NO_CHECKPOINT = "no_checkpoint"
DIVERGED = "diverged"
CACHE_OFF = "cache_off"

NEGLIGIBLE_TOKENS = BLOCK_TOKENS // 2
REPLY_OPENING_TOKENS = 8
NAMED_ROLES = ("system", "developer", "user", "assistant", "tool")  # a client may send any text


@dataclass(frozen=True)
class Miss:
    cause: str
    lost_tokens: int = 0
    """Those that had been computed before."""
    changed: str | None = None
    """For a divergence: `tools`, or a message as in `messages[3] (assistant)`."""
    reason: str | None = None


def explain(attempt: Attempt, history: History) -> Miss:
    ticket, usage = attempt.ticket, attempt.outcome.usage
    if (outline := ticket.outline) is None:
        return _loss(attempt, history.add_text(attempt.fingerprint.blocks) * BLOCK_TOKENS)

    def tokens_through(part: int) -> int:
        return usage.prompt * outline.sizes[part] // outline.sizes[-1]

    known, earlier, change = history.add_chat(outline, ticket.model, usage)
    if change and (lost := tokens_through(change.last_part) - usage.cached) > NEGLIGIBLE_TOKENS:
        return Miss(DIVERGED, lost, _name(outline, known), change.reason)
    if known == 1 and not ticket.call.body.get("tools"):
        earlier = None
    seen = earlier.prompt_tokens or tokens_through(known - 1) if earlier else 0
    previous = max(outline.requests[:-1], default=-1)
    if previous >= known:  # turns that this gateway never saw, as after a restart
        miss = _loss(attempt, max(seen, attempt.candidate.best_anywhere))
        is_redone = tokens_through(previous) - usage.cached > _slack(tokens_through(previous))
        return Miss(FIRST_SEEN) if miss.cause == NEW_TEXT and is_redone else miss
    miss = _loss(attempt, seen)
    if not earlier:
        return miss
    # The template may drop a reply's thinking even though the client sent it back.
    is_answered = earlier.had_thinking and outline.roles[known : known + 1] == ["assistant"]
    is_redone = usage.cached <= earlier.prompt_tokens + REPLY_OPENING_TOKENS
    if miss.cause == NEW_TEXT and is_answered and is_redone:
        reply_tokens = max(0, tokens_through(known) - usage.cached)
        return Miss(DIVERGED, reply_tokens, _name(outline, known), THINKING_REMOVED)
    return miss


def _loss(attempt: Attempt, seen: int) -> Miss:
    """For a prompt whose first `seen` tokens, by estimate, were computed before."""
    usage = attempt.outcome.usage
    slack = _slack(seen)
    lost = min(seen, usage.prompt) - usage.cached
    if usage.known - usage.cached > NEGLIGIBLE_TOKENS:
        return Miss(NO_CHECKPOINT, usage.known - usage.cached)
    if lost <= slack:
        return Miss(NEW_TEXT if seen or usage.cached >= BLOCK_TOKENS else FIRST_SEEN)
    if not attempt.reservation.fields.get("cache_prompt", attempt.ticket.call.may_reuse):
        return Miss(CACHE_OFF, lost)
    is_elsewhere = (
        attempt.candidate.best_anywhere > max(usage.cached, attempt.candidate.predicted) + slack
    )
    return Miss(PLACED_ELSEWHERE if is_elsewhere else EVICTED, lost)


def _slack(estimate: int) -> int:
    return NEGLIGIBLE_TOKENS + estimate // 10


def _name(outline: Outline, part: int) -> str:
    role = outline.roles[part] if outline.roles[part] in NAMED_ROLES else "other"
    return f"messages[{part - 1}] ({role})" if part else "tools"
