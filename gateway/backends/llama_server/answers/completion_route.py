"""Sends a chat to `/completion`, which no parser of the server's touches.

The server then fetches no image, and knows nothing of where messages begin.
"""

import secrets
import time
from contextlib import AbstractAsyncContextManager, suppress

import orjson
from aiohttp import ClientResponse

from engine.models.templates.formats import Thinking
from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import Json, RequestError
from engine.protocol.options import GenerationOptions
from gateway.backends import client
from gateway.backends.attempt import Attempt
from gateway.request import calls
from gateway.request.fitting.media import MEDIA
from gateway.request.usage import Usage

URGE = 1e4
RENDERED = {"messages", "tools"}
# The last chunk would also repeat the prompt and the grammar.
WANTED = ["index", "content", "stop", "stop_type", "timings"]
HISTORY_ONLY = {
    "add_generation_prompt": False,
    "stream": False,
    "n": 1,
    "n_cmpl": 1,
    "n_predict": 0,
    "ignore_eos": False,
}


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


async def leave_checkpoint(attempt: Attempt) -> None:
    """Has the chat route compute the messages of a conversation's first turn.

    On window and hybrid models, only that route leaves a checkpoint before the user's message, from
    which the next conversation goes on.
    """
    ticket, reservation = attempt.ticket, attempt.reservation
    is_kept = ticket.call.may_reuse and reservation.fields.get("cache_prompt") is not False
    is_new = ticket.is_opening and attempt.candidate.to_compute > BLOCK_TOKENS
    if is_new and is_kept and not ticket.call.body.get("return_progress"):
        # It samples one token even so, and some of its parsers refuse any but the end token.
        ending = {"logit_bias": [[attempt.backend.profile.props.get("eos_token") or "", URGE]]}
        cost, fields = Usage(), HISTORY_ONLY | ending
        with suppress(RequestError):  # if the request is at fault, it hears so itself
            async with attempt.backend.driver.send(attempt, fields=fields) as reply:
                cost.read(await client.read_json(reply))
        reservation.primed += cost.computed
        attempt.backend.load.time_prefill(cost.computed, cost.prompt_seconds)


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
