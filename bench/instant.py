"""A stand-in for llama-server that computes nothing, so that only the gateway's cost is timed."""

import asyncio
import sys

import orjson
import uvloop
from aiohttp import web

from engine.protocol.errors import Json
from engine.protocol.web import DONE, event, json_response

PROPS = {"default_generation_settings": {"n_ctx": 2**20}, "total_slots": 2000, "chat_template": ""}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
HEAD = {"id": "chatcmpl-0123456789abcdef", "created": 1, "model": "instant", "object": "chat"}


def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
    return event(HEAD | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


async def chat(request: web.Request) -> web.StreamResponse:
    """Streams `max_tokens` events, `gap` seconds apart."""
    body = orjson.loads(await request.read())
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    token = chunk({"content": " word"})
    for _ in range(body["max_tokens"]):
        await response.write(token)
        await asyncio.sleep(body.get("gap", 0))
    await response.write_eof(
        chunk({}, "length") + event(HEAD | {"choices": [], "usage": USAGE}) + DONE
    )
    return response


async def describe(request: web.Request) -> web.Response:
    return json_response(PROPS | {"data": [{"id": "instant"}]})


async def template(request: web.Request) -> web.Response:
    messages = orjson.loads(await request.read())["messages"]
    return json_response({"prompt": "".join(str(message["content"]) for message in messages)})


async def tokenize(request: web.Request) -> web.Response:
    body = orjson.loads(await request.read())
    tokens = [] if body.get("with_pieces") else list(body["content"].encode()[::4])
    return json_response({"tokens": tokens})


if __name__ == "__main__":
    app = web.Application(client_max_size=2**26)
    app.add_routes([web.get(path, describe) for path in ("/health", "/props", "/v1/models")])
    app.add_routes([web.post("/apply-template", template), web.post("/tokenize", tokenize)])
    app.add_routes([web.post("/v1/chat/completions", chat)])
    loop = uvloop.new_event_loop()
    web.run_app(
        app, host="127.0.0.1", port=int(sys.argv[1]), backlog=2048, access_log=None, loop=loop
    )
