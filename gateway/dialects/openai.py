"""OpenAI's chat, completions and embeddings. This is the gateway's own shape, so little changes."""

import time
from typing import Any, ClassVar

from aiohttp import web

from engine.protocol.errors import Json, RequestError
from engine.protocol.web import DONE, event, json_response
from gateway.dialects.base import Dialect, ModelCard, Service
from gateway.request import calls
from gateway.request.calls import Call

STATUSES = {"ready": "loaded", "starting": "loading"}  # as llama-server's router has them


class Chat(Dialect):
    path: ClassVar[str] = calls.CHAT
    chunk_object: ClassVar[str] = "chat.completion.chunk"
    empty_choice: ClassVar[Json] = {"delta": {}}

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        options = body.get("stream_options")
        self._wants_usage = isinstance(options, dict) and options.get("include_usage")
        self._last: Json = {"id": "", "created": int(time.time()), "model": body.get("model") or ""}
        self._held: Json | None = None

    def call(self) -> Call:
        return Call(self.path, self.body)

    def reply(self, whole: Any) -> Any:
        return whole

    def events(self, chunk: Json) -> bytes:
        self._last = chunk
        if self._wants_usage:
            return event(chunk)
        # The gateway always asks for usage. A client that did not expects a choice in every chunk,
        # and llama.cpp's timings in the last one.
        held, self._held = self._held, None
        if not chunk.get("choices"):
            timings = {"timings": chunk["timings"]} if "timings" in chunk else {}
            return event(held | timings) if held else b""
        match chunk["choices"]:
            case [{"finish_reason": str()}, *_]:
                self._held = chunk
        return (event(held) if held else b"") + (b"" if self._held else event(chunk))

    def heartbeat(self) -> bytes:
        head = {key: self._last.get(key) for key in ("id", "created", "model")}
        choice = {"index": 0, "finish_reason": None} | self.empty_choice
        return event(head | {"object": self.chunk_object, "choices": [choice]})

    def end(self) -> bytes:
        return (event(self._held) if self._held else b"") + DONE

    def error_event(self, error: RequestError) -> bytes:
        return event(error.body())


class Text(Chat):
    path = calls.TEXT
    chunk_object = "text_completion"
    empty_choice = {"text": ""}


class Embeddings(Chat):
    def call(self) -> Call:
        return Call(calls.EMBEDDINGS, {k: v for k, v in self.body.items() if k != "stream"})


def routes(service: Service) -> list[web.RouteDef]:
    async def list_models(request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [*map(_card, service.models(request))]})

    async def show_model(request: web.Request) -> web.Response:
        return json_response(_card(service.model(request, request.match_info["name"])))

    return [
        *(web.post(f"{at}/chat/completions", service.relay(Chat)) for at in ("/v1", "")),
        *(web.get(f"{at}/models", list_models) for at in ("/v1", "")),
        web.get("/v1/models/{name:.+}", show_model),
        web.post("/v1/completions", service.relay(Text)),
        web.post("/v1/embeddings", service.relay(Embeddings)),
    ]


def _card(model: ModelCard) -> Json:
    failure = {"failed": True, "error": model.problem} if model.problem else {}
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "warmslot",
        "meta": {"n_ctx": model.context},
        "status": {"value": STATUSES.get(model.state, "unloaded"), "state": model.state} | failure,
    }
