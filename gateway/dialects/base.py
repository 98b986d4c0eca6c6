"""What a dialect is, and what it may ask of the gateway."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from aiohttp import web
from aiohttp.typedefs import Handler

from engine.protocol.errors import Json, RequestError
from gateway.request.budget import aside
from gateway.request.calls import Call


class Dialect(ABC):
    """Translates one client request into a `Call`, and its reply back. One instance a request.

    A stream is `start`, then any mix of `events` and `heartbeat`, then `end` or `error_event`.
    """

    stream_type: ClassVar[str] = "text/event-stream"

    def __init__(self, body: Json) -> None:
        """Raises RequestError, naming the field, if `body` is not of this dialect."""
        self.body = body

    @classmethod
    async def open(cls, body: Json, request: web.Request) -> Self:
        """For a dialect whose requests may refer to earlier ones."""
        return await aside(cls, body)

    async def close(self) -> None:
        """Called once the reply is whole, before the client is sent its end."""
        return

    @abstractmethod
    def call(self) -> Call: ...

    @abstractmethod
    def reply(self, whole: Any) -> Any:
        """The client's answer, from the backend's answer to a call that does not stream."""

    def start(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, chunk: Json) -> bytes:
        """What one of the backend's chunks becomes. A chat's last chunk always has `usage`."""

    @abstractmethod
    def heartbeat(self) -> bytes:
        """A valid event that adds nothing. Some clients crash on comments, or ignore them."""

    def end(self) -> bytes:
        return b""

    @abstractmethod
    def error_event(self, error: RequestError) -> bytes: ...

    @classmethod
    def error_body(cls, error: RequestError) -> Json:
        return error.body()


@dataclass(frozen=True)
class ModelCard:
    name: str
    context: int
    """0 where the server does not say."""
    capabilities: frozenset[str]
    """Among `completion`, `embedding`, `tools`, `thinking` and `vision`."""
    template: str
    identity: str
    """A hex digest that changes when the model does."""
    created: int
    state: str = "ready"
    """Or `stopped`, `starting`, `stopping` or `failed`."""
    problem: str = ""


class Service(Protocol):
    def relay(self, dialect: type[Dialect]) -> Handler:
        """A handler that serves a request of that dialect from start to finish."""

    def models(self, request: web.Request) -> list[ModelCard]:
        """Every model and alias that the caller may use. Never waits for a backend."""

    def model(self, request: web.Request, name: str | None) -> ModelCard:
        """The model that `name` leads to. Raises RequestError if there is none."""

    async def count_tokens(self, request: web.Request, call: Call) -> int:
        """The length of the call's prompt."""
