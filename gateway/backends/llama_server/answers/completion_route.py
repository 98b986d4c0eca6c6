"""Sends a chat to `/completion`, which no parser of the server's touches.

The server then knows nothing of where messages begin, and fetches no image.
"""

import secrets
import time
from contextlib import AbstractAsyncContextManager

import orjson
from aiohttp import ClientResponse

from engine.protocol.errors import Json
from engine.protocol.options import GenerationOptions
from engine.templates.formats import Thinking
from gateway.backends.attempt import Attempt
from gateway.request import calls
from gateway.request.fitting.media import MEDIA

RENDERED = {"messages", "tools"}
# The last chunk would also repeat the prompt and the grammar.
WANTED = ["index", "content", "stop", "stop_type", "timings"]


def inline_media(messages: list[Json]) -> list[str] | None:
    """Each image or sound in base64. None if one of them is only an address."""
    contents = (message.get("content") for message in messages)
    found = []
    for part in (part for content in contents if isinstance(content, list) for part in content):
        match part:
            case {"type": str(kind)} if kind in MEDIA:
                match part.get(kind):
                    case {"url": str(url)} if url.startswith("data:"):
                        found.append(url.partition(",")[2])
                    case {"data": str(data)} if ":" not in data:
                        found.append(data)
                    case _:
                        return None
    return found


def thinking_budget(body: Json) -> int:
    asked = {name: body.get(name) for name in ("thinking_budget_tokens", "reasoning_budget_tokens")}
    return GenerationOptions.read(asked).thinking_budget_tokens


def budget_fields(thinking: Thinking, budget: int) -> Json:
    return {
        "reasoning_budget_start_tag": thinking.opening.strip(),
        "reasoning_budget_end_tag": thinking.closing.strip(),
        "reasoning_budget_message": "",  # without which it forces no end
    } | ({"reasoning_budget_tokens": budget} if budget >= 0 else {})


class AsChat:
    """Words that route's chunks as a chat's."""

    def __init__(self, model: str) -> None:
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model,
        }

    def __call__(self, chunk: Json) -> Json:
        reason = "length" if chunk.get("stop_type") == "limit" else "stop"
        scores = chunk.get("completion_probabilities")
        choice = {
            "index": chunk["index"],
            "delta": {"content": chunk["content"]},
            "logprobs": scores and {"content": scores},
            "finish_reason": reason if chunk["stop"] else None,
        }
        extras = {key: chunk[key] for key in ("timings", "prompt_progress") if key in chunk}
        return self._head | {"choices": [choice]} | extras


def send(
    attempt: Attempt, prompt: str, fields: Json
) -> AbstractAsyncContextManager[ClientResponse]:
    chat, backend = attempt.ticket.call.body, attempt.backend
    media = inline_media(chat["messages"])
    body = {key: value for key, value in chat.items() if key not in RENDERED} | fields
    body |= attempt.reservation.fields | {
        "model": backend.profile.remote_model,
        "response_fields": WANTED,
        "prompt": {"prompt_string": prompt, "multimodal_data": media} if media else prompt,
    }
    return backend.client.open(
        "POST", calls.NATIVE, orjson.dumps(body), query=backend.profile.routing
    )
