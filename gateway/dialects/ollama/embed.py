"""Ollama's two routes for embeddings: /api/embed, and the older /api/embeddings for one text."""

from typing import Annotated, Any

from pydantic import Field

from engine.protocol.errors import Json
from engine.protocol.options import Fields
from gateway.dialects.chat_reply import Vectors
from gateway.dialects.chat_request import Many, present
from gateway.dialects.ollama.base import OllamaDialect
from gateway.request import calls
from gateway.request.calls import Call


class EmbedRequest(Fields):
    input: str | Many[str] = ""
    prompt: str = ""
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0)] = 0


class Embed(OllamaDialect):
    inputs = ("input",)

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._request = EmbedRequest.read(body)

    def call(self) -> Call:
        asked = self._request
        body = {
            "model": self.model,
            "input": getattr(asked, self.inputs[0]),
            "dimensions": asked.dimensions or None,
            "truncation": "auto" if asked.truncate else None,
        }
        return Call(calls.EMBEDDINGS, present(body))

    def loaded(self) -> Json:
        return {"model": self.model, "embeddings": []}

    def reply(self, whole: Any) -> Json:
        vectors = Vectors.read(whole)
        return {
            "model": self.model,
            "embeddings": [row.embedding for row in sorted(vectors.data, key=lambda r: r.index)],
            "prompt_eval_count": vectors.usage.prompt_tokens,
        } | self.durations()

    def events(self, chunk: Json) -> bytes:
        return b""  # embeddings never stream

    def heartbeat(self) -> bytes:
        return b""


class Embeddings(Embed):
    inputs = ("prompt",)

    def loaded(self) -> Json:
        return {"embedding": []}

    def reply(self, whole: Any) -> Json:
        return {"embedding": Vectors.read(whole).data[0].embedding}
