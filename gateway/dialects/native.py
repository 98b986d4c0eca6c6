"""llama.cpp's own routes."""

from functools import reduce
from typing import Any, ClassVar, Self

from aiohttp import web
from pydantic import BaseModel, Field, field_validator

from engine.protocol.embeddings import RERANK_PATHS
from engine.protocol.errors import Json, RequestError, invalid
from engine.protocol.options import Fields
from engine.protocol.web import event
from gateway.dialects.base import Dialect, Service
from gateway.dialects.chat_reply import BackendReply, Vector
from gateway.request import calls
from gateway.request.budget import aside
from gateway.request.calls import Call

MAX_FIELD_CHARACTERS = 4096


class Completion(Dialect):
    path: ClassVar[str] = calls.NATIVE

    def __init__(self, body: Json) -> None:
        # The gateway picks the fields itself, since it needs the timings whatever the client wants.
        self._fields = body.get("response_fields") or []
        if not isinstance(self._fields, list) or not all(isinstance(f, str) for f in self._fields):
            raise RequestError(
                "response_fields: must be a list of strings", param="response_fields"
            )
        if sum(len(field) + 1 for field in self._fields) > MAX_FIELD_CHARACTERS:
            raise invalid("response_fields", f"at most {MAX_FIELD_CHARACTERS} characters in all")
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


class _Row(BaseModel):
    index: int = 0
    embedding: list[Vector]

    @field_validator("embedding", mode="before")
    @classmethod
    def _as_rows(cls, value: Any) -> Any:
        """A pooled text is one row, and any other has a row for each token."""
        match value:
            case [list(), *_]:
                return value
        return [value]


class _Rows(BackendReply):
    data: list[_Row] = Field(min_length=1)


class Embedding(Completion):
    def call(self) -> Call:
        texts = self.body.get("input", self.body.get("content"))
        kept = {key: self.body[key] for key in ("model", "embd_normalize") if key in self.body}
        return Call(calls.EMBEDDINGS, kept | {"input": texts, "per_token": True})

    def reply(self, whole: Any) -> Any:
        return [dict(row) for row in _Rows.read(whole).data]


class _TeiOptions(Fields):
    return_text: bool = False
    truncate: bool = False


class _Rank(BaseModel):
    index: int
    relevance_score: float


class _Ranking(BackendReply):
    results: list[_Rank]


class Rerank(Completion):
    """Backends are asked in Jina's shape, since TEI's, which has `texts`, reports no usage."""

    _path: str
    """The client's own, since not every kind of server has all four."""

    def __init__(self, body: Json) -> None:
        super().__init__({key: value for key, value in body.items() if key != "stream"})
        self._tei = _TeiOptions.read(body) if "texts" in body else None
        if self._tei:
            self.body.setdefault("documents", self.body.pop("texts"))
            if self._tei.truncate:
                self.body["truncation"] = "auto"

    @classmethod
    async def open(cls, body: Json, request: web.Request) -> Self:
        dialect = await aside(cls, body)
        dialect._path = request.path
        return dialect

    def call(self) -> Call:
        return Call(self._path, self.body)

    def reply(self, whole: Any) -> Any:
        if not self._tei:
            return whole
        has_texts = self._tei.return_text and isinstance(self.body["documents"], list)
        texts = dict(enumerate(self.body["documents"])) if has_texts else {}
        return [
            {"index": rank.index, "score": rank.relevance_score}
            | ({"text": texts.get(rank.index)} if has_texts else {})
            for rank in _Ranking.read(whole).results
        ]


def _child(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def routes(service: Service) -> list[web.RouteDef]:
    return [
        *(web.post(path, service.relay(Completion)) for path in ("/completion", "/completions")),
        *(web.post(path, service.relay(Embedding)) for path in ("/embedding", "/embeddings")),
        *(web.post(path, service.relay(Rerank)) for path in RERANK_PATHS),
        web.post("/infill", service.relay(Infill)),
    ]
