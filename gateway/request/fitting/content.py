"""Repairs within one message."""

from collections.abc import Iterable
from typing import Any

from engine.protocol.errors import Json

BLANK = " "
READ_FIELDS = ("reasoning_content", "tool_calls", "tool_call_id", "name")


def parts_of(content: Any) -> list[Json]:
    if isinstance(content, list):
        return content
    return [text_part(content)] if content else []


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def joined(contents: Iterable[Any], separator: str = "\n") -> str | list[Json]:
    """A string unless there are media, since templates differ in what they put between parts."""
    parts = [part for content in contents for part in parts_of(content)]
    if all(part["type"] in ("text", "refusal") for part in parts):
        return separator.join(part[part["type"]] for part in parts)
    return parts


def drop_null_fields(messages: list[Json]) -> list[Json]:
    """SDKs send a reply back with every field that it might have had."""

    def without(message: Json) -> Json:
        kept = {k: v for k, v in message.items() if v is not None or k not in READ_FIELDS}
        return {"content": None} | kept

    return [without(m) if None in m.values() or "content" not in m else m for m in messages]


def refusals_as_text(messages: list[Json]) -> list[Json]:
    def as_text(part: Json) -> Json:
        return text_part(part["refusal"]) if part["type"] == "refusal" else part

    return [
        m | {"content": [*map(as_text, m["content"])]}
        if m["role"] == "assistant" and isinstance(m.get("content"), list)
        else m
        for m in messages
    ]


def join_parts(messages: list[Json]) -> list[Json]:
    return [
        m | {"content": joined([m["content"]])} if isinstance(m.get("content"), list) else m
        for m in messages
    ]


def fill_empty_messages(messages: list[Json]) -> list[Json]:
    def is_empty(message: Json) -> bool:
        return not (message.get("tool_calls") or joined([message.get("content")]))

    history, prefill = split_prefill(messages)
    return [m | {"content": BLANK} if is_empty(m) else m for m in history] + prefill


def fill_missing_thinking(messages: list[Json]) -> list[Json]:
    history, prefill = split_prefill(messages)
    return [
        m | {"reasoning_content": BLANK}
        if m["role"] == "assistant" and not m.get("reasoning_content")
        else m
        for m in history
    ] + prefill


def drop_thinking(messages: list[Json]) -> list[Json]:
    """On a llama-server, Devstral's template loses the text of a reply that has thinking."""
    history, prefill = split_prefill(messages)
    return [
        m | {"reasoning_content": ""} if m.get("reasoning_content") else m for m in history
    ] + prefill


def split_prefill(messages: list[Json]) -> tuple[list[Json], list[Json]]:
    """The history, and the message that the reply continues, if there is one."""
    is_begun = messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")
    return (messages[:-1], messages[-1:]) if is_begun else (messages, [])
