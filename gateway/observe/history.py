"""Compares a conversation with the earlier ones of its scope. It remembers hashes, never text.

Each history is hashed exactly, and again through a few blurs, such as without its digits. Where a
blurred history reaches further than the exact one, the blur names what changed.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

import orjson
from cachetools import LRUCache

from engine.protocol.blocks import BlockHash, Chain, link
from engine.protocol.messages import SYSTEM_ROLES
from gateway.request.conversation import Outline
from gateway.request.usage import Usage

REMEMBERED_HASHES = 40_000  # about the last 5,000 turns
MOST_PARTS, MOST_BYTES = 512, 2**20  # that are looked into, of what is new in one request
MOST_BLOCKS = 4096
THINKING = re.compile(rb"<think>.*?(</think>\s*|\Z)", re.DOTALL)
THINKING_REMOVED = "thinking_removed"


def _sorted_tools(number: int, part: bytes) -> bytes:
    if number:
        return part
    tools, *settings = orjson.loads(part)
    items = [*(tools if isinstance(tools, list) else []), settings]
    return b"".join(sorted(orjson.dumps(item, option=orjson.OPT_SORT_KEYS) for item in items))


BLURS: dict[str, Callable[[int, bytes], bytes]] = {
    "tools_reordered": _sorted_tools,
    THINKING_REMOVED: lambda _, part: THINKING.sub(b"", part),
    "digits_changed": lambda _, part: part.translate(None, b"0123456789"),
}


class Seen(NamedTuple):
    blurred: tuple[BlockHash, ...]
    prompt_tokens: int = 0
    """Zero unless this very history was once a whole prompt."""
    had_thinking: bool = False


class Change(NamedTuple):
    reason: str
    last_part: int
    """How far the conversation goes on like the earlier one, after the part that changed."""


class Comparison(NamedTuple):
    known_parts: int
    last_known: Seen | None
    change: Change | None


class History:
    def __init__(self) -> None:
        self._histories = LRUCache[BlockHash, Seen](REMEMBERED_HASHES // 4)
        self._seen = LRUCache[BlockHash, None](REMEMBERED_HASHES)

    def add_text(self, blocks: Chain) -> int:
        """Remember a raw prompt. Returns how many of its blocks had been seen."""
        known = len(list(takewhile(self._seen.__contains__, blocks[:MOST_BLOCKS])))
        self._see(*blocks[:MOST_BLOCKS])
        return known

    def add_chat(self, outline: Outline, model: str, usage: Usage) -> Comparison:
        def key(part: int) -> BlockHash:
            return link(outline.hashes[part], model.encode())

        count = len(outline.parts)
        known = next((n for n in range(count, 0, -1) if key(n - 1) in self._histories), 0)
        last_known = self._histories.get(key(known - 1)) if known else None
        reach = bisect_right(outline.sizes, MOST_BYTES + (outline.sizes[known - 1] if known else 0))
        examined = range(known, min(reach, known + MOST_PARTS))
        hashes, blurred = last_known.blurred if last_known else _roots(outline, model), []
        for number in examined:
            parts = (blur(number, outline.parts[number]) for blur in BLURS.values())
            blurred.append(hashes := tuple(map(link, hashes, parts)))
        pairs = _pairs(outline, examined)
        change = self._blurred_match(outline, known, blurred) or self._moved(outline, known, pairs)
        if examined.stop < count:
            hashes = (key(count - 1),) * len(BLURS)
            if change and change.last_part == examined.stop - 1:
                change = Change(change.reason, count - 1)

        for number, new in zip(examined, blurred, strict=True):
            self._histories[key(number)] = Seen(new)
            self._see(*new)
        self._see(*pairs.values())
        self._histories[key(count - 1)] = Seen(hashes, usage.prompt, usage.has_thought)
        return Comparison(known, last_known, change)

    def _blurred_match(
        self, outline: Outline, known: int, blurred: list[tuple[BlockHash, ...]]
    ) -> Change | None:
        if outline.roles[known:] == ["user"]:
            return None  # a new question with another number in it is simply new text
        for column, reason in enumerate(BLURS):
            if alike := sum(hashes[column] in self._seen for hashes in blurred):
                return Change(reason, known + alike - 1)
        return None

    def _moved(self, outline: Outline, known: int, pairs: dict[int, BlockHash]) -> Change | None:
        familiar = [n for n, pair in pairs.items() if n > known and pair in self._seen]
        if not familiar:
            return None
        is_oldest = known > 0 and all(role in SYSTEM_ROLES for role in outline.roles[1:known])
        is_dropped = is_oldest and familiar[0] == known + 1
        return Change("oldest_dropped" if is_dropped else "edited", familiar[-1])

    def _see(self, *hashes: BlockHash) -> None:
        self._seen.update(dict.fromkeys(hashes))


def _roots(outline: Outline, model: str) -> tuple[BlockHash, ...]:
    return tuple(link(outline.root, f"{model} {name}".encode()) for name in BLURS)


def _pairs(outline: Outline, examined: range) -> dict[int, BlockHash]:
    """Each message with the one before it, which finds it again wherever it has moved to."""
    parts = range(max(2, examined.start), examined.stop)
    return {n: link(outline.root, outline.parts[n - 1] + outline.parts[n]) for n in parts}
