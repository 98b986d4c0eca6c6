"""llama.cpp's own routes."""

from functools import reduce
from typing import Any, ClassVar

from aiohttp import web

from engine.protocol.errors import Json, RequestError
from engine.protocol.web import event
from gateway.dialects.base import Dialect, Service
from gateway.dialects.chat_reply import Vectors
from gateway.request import calls
from gateway.request.calls import Call


class Completion(Dialect):
    path: ClassVar[str] = calls.NATIVE

    def __init__(self, body: Json) -> None:
        # The gateway picks the fields itself, since it needs the timings whatever the client wants.
        self._fields = body.get("response_fields") or []
        if not isinstance(self._fields, list) or not all(isinstance(f, str) for f in self._fields):
            raise RequestError(
                "response_fields: must be a list of strings", param="response_fields"
            )
        super().__init__({key: value for key, value in body.items() if key != "response_fields"})

    def call(self) -> Call:
        return Call(self.path, self.body)

    def reply(self, whole: Any) -> Any:
        return [*map(self._select, whole)] if isinstance(whole, list) else self._select(whole)

    def events(self, chunk: Json) -> bytes:
        return event(self._select(chunk) if chunk.get("stop") else chunk)

    def heartbeat(self) -> bytes:
        return event({"index": 0, "content": "", "tokens": [], "stop": False})

    def error_event(self, error: RequestError) -> bytes:
        return event(error.body())

    def _select(self, result: Json) -> Json:
        found = {field: reduce(_child, field.split("/"), result) for field in self._fields}
        return {k: v for k, v in found.items() if v is not None} if self._fields else result


class Infill(Completion):
    path = calls.INFILL


class Embedding(Completion):
    def call(self) -> Call:
        texts = self.body.get("input", self.body.get("content"))
        return Call(calls.EMBEDDINGS, {"model": self.body.get("model"), "input": texts})

    def reply(self, whole: Any) -> Any:
        rows = Vectors.read(whole).data
        return [{"index": row.index, "embedding": [row.embedding]} for row in rows]


def _child(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def routes(service: Service) -> list[web.RouteDef]:
    return [
        *(web.post(path, service.relay(Completion)) for path in ("/completion", "/completions")),
        *(web.post(path, service.relay(Embedding)) for path in ("/embedding", "/embeddings")),
        web.post("/infill", service.relay(Infill)),
    ]
