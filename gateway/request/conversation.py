"""A chat request in outline: a hash and a size for each message. Says nothing of tokens."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import orjson
from xxhash import xxh3_128_digest

from engine.protocol.blocks import BlockHash, link, root_hash
from engine.protocol.errors import Json, RequestError
from engine.protocol.messages import SYSTEM_ROLES
from engine.protocol.options import MAX_MESSAGES

# Besides the tools, these change how every message is rendered or computed.
SETTINGS = ("chat_template_kwargs", "reasoning_effort", "lora")
FRAMING_BYTES = 16


@dataclass(frozen=True)
class Outline:
    """Part 0 is the tools and settings, and part n is message n - 1."""

    root: BlockHash
    parts: list[bytes]
    hashes: list[BlockHash]
    """Of everything up to and including each part, within one scope."""
    sizes: list[int]
    """In bytes, up to and including each part."""
    roles: list[Any]

    @classmethod
    def of(cls, body: Json, scope: str) -> "Outline":
        messages = body["messages"]
        head = orjson.dumps([body.get("tools") or None, *map(body.get, SETTINGS)])
        parts = [head, *map(_essence, messages)]
        root, *hashes = accumulate(parts, link, initial=root_hash("", scope))
        sizes = list(accumulate(len(part) + FRAMING_BYTES for part in parts))
        return cls(
            root, parts, hashes, sizes, [None, *(message.get("role") for message in messages)]
        )

    @cached_property
    def requests(self) -> list[int]:
        """The last part of each request that this conversation has made, this one included."""
        last = len(self.roles) - 1
        replies = (n for n in range(2, last + 1) if self.roles[n] == "assistant")
        return [*(n - 1 for n in replies if self.roles[n - 1] != "assistant"), last]


def check_messages(body: Json) -> list[Json]:
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise RequestError("messages: must be a list of at least one message", param="messages")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"messages: at most {MAX_MESSAGES} in one request", param="messages")
    return messages


def is_media(part: Any) -> bool:
    return isinstance(part, dict) and not isinstance(part.get("text", part.get("refusal")), str)


def has_media(messages: list[Json]) -> bool:
    contents = (message.get("content") for message in messages)
    return any(any(map(is_media, content)) for content in contents if isinstance(content, list))


def text_of(content: Any) -> str:
    """A message's text, in which an image or a sound counts by its content."""
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    return "\n".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    if is_media(part):
        return xxh3_128_digest(orjson.dumps(part.get(str(part.get("type")), part))).hex()
    return str(part.get("text", part.get("refusal")) if isinstance(part, dict) else part)


def _essence(message: Json) -> bytes:
    """Leaves out what clients vary freely between turns and dialects, such as `cache_control`."""
    role, said = message.get("role"), message.get("content")
    text = said if type(said) is str else text_of(said)
    essence = f"{'system' if role in SYSTEM_ROLES else role}\n".encode() + text.encode()
    calls = message.get("tool_calls")
    if isinstance(calls, list) and calls:
        return essence + orjson.dumps([isinstance(c, dict) and c.get("function") for c in calls])
    return essence
