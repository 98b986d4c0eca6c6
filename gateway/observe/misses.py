"""Says why a prompt's tokens had to be computed. It remembers hashes, and never text.

Each conversation is hashed exactly, and again through a few blurs, such as without its
digits. Where a blurred history reaches further than the exact one, the blur names what changed.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import orjson

from engine.cache.blocks import BLOCK_TOKENS, BlockHash, link
from gateway.conversation import Outline, leading_system
from gateway.lru import Lru
from gateway.routing.ticket import Placement

REMEMBERED_HASHES = 40_000  # about the last 5,000 turns
NEW_TEXT = "new_text"
FIRST_SEEN = "first_seen"
EVICTED = "evicted"
PLACED_ELSEWHERE = "placed_elsewhere"
NO_CHECKPOINT = "no_checkpoint"
DIVERGED = "diverged"
CACHE_OFF = "cache_off"
CAUSES = (NEW_TEXT, FIRST_SEEN, EVICTED, PLACED_ELSEWHERE, NO_CHECKPOINT, DIVERGED, CACHE_OFF)

THINKING = re.compile(rb"<think>.*?(</think>\s*|\Z)", re.DOTALL)


def _sorted_tools(number: int, part: bytes) -> bytes:
    if number:
        return part
    tools, *settings = orjson.loads(part)
    items = tools if isinstance(tools, list) else []
    return b"".join(
        sorted(orjson.dumps(item, option=orjson.OPT_SORT_KEYS) for item in [*items, settings])
    )


BLURS: dict[str, Callable[[int, bytes], bytes]] = {
    "tools_reordered": _sorted_tools,
    "thinking_removed": lambda _, part: THINKING.sub(b"", part),
    "digits_changed": lambda _, part: part.translate(None, b"0123456789"),
}


@dataclass(frozen=True)
class Miss:
    cause: str
    lost_tokens: int = 0
    """Those that had been computed before."""
    changed: str | None = None
    """For a divergence: `tools`, or a message as in `messages[3] (assistant)`."""
    reason: str | None = None


class _Seen(NamedTuple):
    """What is known of one history: the prompt that it was, if any, and its blurred hashes."""

    prompt_tokens: int
    had_thinking: bool
    blurred: tuple[BlockHash, ...]


class Misses:
    def __init__(self) -> None:
        self._histories = Lru[BlockHash, _Seen](REMEMBERED_HASHES // 4)
        self._sightings = Lru[BlockHash, None](REMEMBERED_HASHES)

    def explain(self, placement: Placement) -> Miss:
        outline = placement.ticket.outline
        if outline is None:
            return self._explain_text(placement)
        model = placement.ticket.model.encode()
        keys = [link(history, model) for history in outline.hashes]
        known = next((n + 1 for n in reversed(range(len(keys))) if keys[n] in self._histories), 0)
        blurred = self._blur(outline, keys, known, model)
        miss = self._divergence(placement, outline, keys, known, blurred)
        miss = miss or self._loss(placement, *self._seen_before(placement, outline, keys, known))
        self._remember(placement, outline, keys, known, blurred)
        return miss

    def _explain_text(self, placement: Placement) -> Miss:
        blocks = placement.fingerprint.blocks
        seen = next(
            (n for n, block in enumerate(blocks) if block not in self._sightings), len(blocks)
        )
        for block in blocks:
            self._sightings.put(block, None)
        return self._loss(placement, seen * BLOCK_TOKENS, None)

    def _seen_before(
        self, placement: Placement, outline: Outline, keys: list[BlockHash], known: int
    ) -> tuple[int, int | None]:
        """The tokens that earlier requests computed, and the last reply if it had thinking."""
        if known < 2 and not placement.ticket.call.body.get("tools"):
            return 0, None
        seen = self._histories.get(keys[known - 1]) if known else None
        if seen and seen.prompt_tokens:
            is_answered = known < len(keys) and outline.roles[known] == "assistant"
            return seen.prompt_tokens, known if seen.had_thinking and is_answered else None
        return placement.usage.prompt * outline.sizes[known - 1] // outline.sizes[
            -1
        ] if known else 0, None

    def _loss(self, placement: Placement, seen: int, thinking_part: int | None) -> Miss:
        usage = placement.usage
        slack = BLOCK_TOKENS // 2 + seen // 10  # `seen` may be an estimate
        lost = min(seen, usage.prompt) - usage.cached
        if (
            placement.fields.get("cache_prompt", placement.ticket.call.body.get("cache_prompt"))
            is False
        ):
            return (
                Miss(CACHE_OFF, max(0, lost))
                if lost > slack
                else Miss(NEW_TEXT if seen else FIRST_SEEN)
            )
        if usage.known - usage.cached > BLOCK_TOKENS // 2:
            return Miss(NO_CHECKPOINT, usage.known - usage.cached)
        if lost > slack:
            is_elsewhere = placement.best_anywhere > max(usage.cached, placement.predicted) + slack
            return Miss(PLACED_ELSEWHERE if is_elsewhere else EVICTED, lost)
        if thinking_part and usage.cached <= seen + 8 and usage.computed > BLOCK_TOKENS:
            return Miss(
                DIVERGED, 0, f"messages[{thinking_part - 1}] (assistant)", "thinking_removed"
            )
        return Miss(NEW_TEXT if seen or usage.cached >= BLOCK_TOKENS else FIRST_SEEN)

    def _divergence(
        self,
        placement: Placement,
        outline: Outline,
        keys: list[BlockHash],
        known: int,
        blurred: list[tuple[BlockHash, ...]],
    ) -> Miss | None:
        """The first part that differs from an earlier request, if the rest shows that one did."""
        if not blurred:
            return None
        usage = placement.usage

        def miss(reason: str, last_part: int) -> Miss | None:
            reach = usage.prompt * outline.sizes[last_part] // outline.sizes[-1]
            changed = f"messages[{known - 1}] ({_role(outline, known)})" if known else "tools"
            lost = reach - usage.cached
            return Miss(DIVERGED, lost, changed, reason) if lost > BLOCK_TOKENS // 2 else None

        for column, reason in enumerate(BLURS):
            same = [hashes for hashes in blurred if hashes[column] in self._sightings]
            # A new question with another number in it is simply new text.
            if same and (known < len(keys) - 1 or outline.roles[known] != "user"):
                return miss(reason, known + len(same) - 1)
        pairs = _pairs(outline, known + 1)
        familiar = [part for part, pair in pairs.items() if pair in self._sightings]
        if not familiar:
            return None
        opening = leading_system(placement.ticket.call.body["messages"]) + 1
        is_dropped = known == opening and familiar[0] == known + 1
        return miss("oldest_dropped" if is_dropped else "edited", familiar[-1])

    def _blur(
        self, outline: Outline, keys: list[BlockHash], known: int, model: bytes
    ) -> list[tuple[BlockHash, ...]]:
        """The blurred hashes of each history that is new, carried on from the last known one."""
        last = self._histories.get(keys[known - 1]) if known else None
        starts = (
            last.blurred
            if last
            else tuple(link(outline.root, model + name.encode()) for name in BLURS)
        )

        def extend(hashes: tuple[BlockHash, ...], number: int) -> tuple[BlockHash, ...]:
            parts = (blur(number, outline.parts[number]) for blur in BLURS.values())
            return tuple(map(link, hashes, parts))

        return list(accumulate(range(known, len(keys)), extend, initial=starts))[1:]

    def _remember(
        self,
        placement: Placement,
        outline: Outline,
        keys: list[BlockHash],
        known: int,
        blurred: list[tuple[BlockHash, ...]],
    ) -> None:
        for key, hashes in zip(keys[known:], blurred, strict=True):
            self._histories.put(key, _Seen(0, False, hashes))
            for sighting in hashes:
                self._sightings.put(sighting, None)
        for pair in _pairs(outline, known).values():
            self._sightings.put(pair, None)
        if last := self._histories.get(keys[-1]):
            self._histories.put(
                keys[-1], _Seen(placement.usage.prompt, placement.usage.has_thought, last.blurred)
            )


def _pairs(outline: Outline, start: int) -> dict[int, BlockHash]:
    """Each message with the one before it, which finds it again wherever it has moved to."""
    parts = range(max(2, start), len(outline.parts))
    return {n: link(outline.root, outline.parts[n - 1] + outline.parts[n]) for n in parts}


def _role(outline: Outline, part: int) -> str:
    """Only the usual roles are named, since a client may put any text there."""
    role = outline.roles[part]
    return role if role in ("system", "developer", "user", "assistant", "tool") else "other"
