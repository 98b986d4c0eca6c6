"""The one shape that every request takes, whatever dialect it arrived in."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

from engine.protocol.embeddings import RERANK_PATHS
from engine.protocol.errors import Json
from engine.protocol.options import REPLY_LIMITS
from gateway.request.conversation import has_media

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
NATIVE = "/completion"
INFILL = "/infill"
EMBEDDINGS = "/v1/embeddings"
AUDIO = ("/v1/audio/transcriptions", "/audio/transcriptions", "/v1/audio/speech", "/audio/speech")

Post = Callable[[str, Json], Awaitable[Any]]
Task = Literal["completion", "embedding", "rerank"]


@dataclass(frozen=True)
class Call:
    """A request to one of llama-server's routes. Unknown fields and key order survive."""

    path: str
    body: Json
    rewrites: tuple[str, ...] = ()
    """The names of the changes that were made to the model's input, for the metrics."""
    dropped_messages: int = 0
    dropped_tokens: int = 0

    @property
    def is_stream(self) -> bool:
        return self.body.get("stream") is True

    @property
    def may_reuse(self) -> bool:
        return self.body.get("cache_prompt") is not False

    @property
    def is_deterministic(self) -> bool:
        return self.body.get("deterministic") is True

    @property
    def adapters(self) -> Any:
        return self.body.get("lora") or None

    @property
    def reply_limit(self) -> int | None:
        limit = next((n for n in map(self.body.get, REPLY_LIMITS) if type(n) is int), -1)
        return limit if limit >= 0 else None

    @property
    def task(self) -> Task:
        """The capability that a model needs for it."""
        if self.path in RERANK_PATHS:
            return "rerank"
        return "embedding" if self.path == EMBEDDINGS else "completion"

    @property
    def generates(self) -> bool:
        return self.path in (CHAT, TEXT, NATIVE, INFILL)

    @property
    def reuses_cache(self) -> bool:
        return self.generates or self.path in AUDIO

    @property
    def has_media(self) -> bool:
        if self.path == CHAT:
            return has_media(self.body["messages"])
        if self.task == "rerank":
            documents = self.body.get("documents")
            items = [self.body.get("query"), *(documents if isinstance(documents, list) else [])]
            return any(isinstance(item, dict) and item.get("image") for item in items)
        prompt = self.body.get("prompt")
        return any(isinstance(p, dict) for p in (prompt if isinstance(prompt, list) else [prompt]))
