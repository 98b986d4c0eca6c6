"""What Ollama's routes share: lines of JSON, errors, and requests to load a model."""

import time
from abc import abstractmethod
from typing import Any, ClassVar

import orjson

from engine.protocol.errors import Json, RequestError
from gateway.dialects.base import Dialect
from gateway.dialects.chat_request import ClientRequest


def line(data: Any) -> bytes:
    return orjson.dumps(data, option=orjson.OPT_APPEND_NEWLINE)


class OllamaDialect(Dialect):
    stream_type = "application/x-ndjson"
    inputs: ClassVar[tuple[str, ...]]
    """The fields that give the model something to do."""

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self.model = ClientRequest.read(body).model
        self._started = time.monotonic_ns()

    @abstractmethod
    def loaded(self) -> Json:
        """The answer to a request with no input."""

    def durations(self) -> Json:
        return {"total_duration": time.monotonic_ns() - self._started, "load_duration": 0}

    def error_event(self, error: RequestError) -> bytes:
        return line(self.error_body(error))

    @classmethod
    def error_body(cls, error: RequestError) -> Json:
        return {"error": error.message}
