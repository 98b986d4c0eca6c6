"""Builds the chat request that a dialect's request becomes.

Every dialect goes through these functions, so one conversation gives one prompt, and so one cache
entry, whichever API it arrives by.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from engine.protocol.errors import Json
from engine.protocol.options import Fields, SamplingOptions

EXTENSIONS = frozenset(SamplingOptions.model_fields) | {
    "cache_prompt",
    "chat_template_kwargs",
    "deterministic",
    "n_keep",
    "return_progress",
    "timings_per_token",
    "truncation",
}

Effort = Annotated[str, Field(pattern=r"^[\w-]{1,32}$")]

T = TypeVar("T")
Many = Annotated[list[Annotated[T, BeforeValidator(lambda item: item)]], Field(fail_fast=True)]
"""A list of any length. Its first fault is enough, and other threads may run between its items."""

# Spaced as models write their calls: some templates print the arguments' text as it is.
as_text = json.JSONEncoder(ensure_ascii=False).encode


class ClientRequest(Fields):
    model: str | None = None
    stream: bool = False


def backend_body(sent: Json, translated: Json, *, thinks: bool | None = None) -> Json:
    """The translated fields that have a value, and the extensions among the fields `sent`."""
    extensions = {name: value for name, value in sent.items() if name in EXTENSIONS}
    body = present(translated) | present(extensions)
    kwargs = body.get("chat_template_kwargs", {})
    if thinks is not None and isinstance(kwargs, dict):
        body["chat_template_kwargs"] = {"enable_thinking": thinks} | kwargs
    return body


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def message(role: str, parts: list[Json]) -> Json:
    """A lone text becomes a string, since some templates write a list of one differently."""
    is_plain = len(parts) == 1 and parts[0]["type"] == "text"
    return {"role": role, "content": parts[0]["text"] if is_plain else parts or ""}


def assistant_message(thoughts: Sequence[str], parts: list[Json], calls: list[Json]) -> Json:
    result = message("assistant", parts)
    if reasoning := "\n".join(filter(None, thoughts)):
        result["reasoning_content"] = reasoning
    if calls:
        result["tool_calls"] = calls
    return result


def tool_message(call_id: str, parts: list[Json]) -> Json:
    return message("tool", parts) | {"tool_call_id": call_id}


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str) else as_text(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function}


def tool_fields(tools: list[Json], mode: str | None, name: str | None, parallel: bool) -> Json:
    """`mode` is auto, none or required. `name` is the tool to call, if the client chose one."""
    choice = mode if name is None else {"type": "function", "function": {"name": name}}
    if not tools and choice in ("auto", "none", None):
        return {}
    is_single = name is not None or not parallel
    fields = {"tools": tools, "tool_choice": choice}
    return fields | {"parallel_tool_calls": False} if is_single else fields


def json_format(schema: Json | None) -> Json:
    """The `response_format` for a schema, or for any object."""
    named = {"name": "answer", "schema": schema or {"type": "object"}}
    return {"type": "json_schema", "json_schema": named}
