"""The one shape that every request takes, whatever dialect it arrived in."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from engine.protocol.embeddings import RERANK_PATHS
from engine.protocol.errors import Json
from engine.protocol.options import MAX_CHOICES, REPLY_LIMITS
from gateway.request.conversation import has_media
from gateway.request.fitting.media import modalities_in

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

    @cached_property
    def prompts(self) -> int:
        """A list with a token in it is one prompt."""
        prompt = self.body.get("prompt")
        if self.path not in (TEXT, NATIVE) or not isinstance(prompt, list):
            return 1
        listed = prompt[:MAX_CHOICES]
        return 1 if any(isinstance(item, int) for item in listed) else len(listed) or 1

    @cached_property
    def completions(self) -> int:
        """The slots that it could fill."""
        asked = (n for n in map(self.body.get, ("n", "n_cmpl")) if n is not None)
        try:
            choices = int(float(next(asked, 1))) if self.generates else 1
        except (TypeError, ValueError, OverflowError):  # for the backend to refuse
            choices = 1
        return min(MAX_CHOICES, max(1, choices) * self.prompts)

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

    def surveyed(self) -> Self:
        """Works out now what routing asks again and again, and would take a large call long."""
        _ = self.modalities, self.has_media
        return self

    @cached_property
    def modalities(self) -> set[str]:
        return modalities_in(self.body["messages"]) if self.path == CHAT else set()

    @cached_property
    def has_media(self) -> bool:
        if self.path == CHAT:
            return has_media(self.body["messages"])
        if self.task == "rerank":
            documents = self.body.get("documents")
            items = [self.body.get("query"), *(documents if isinstance(documents, list) else [])]
            return any(isinstance(item, dict) and item.get("image") for item in items)
        prompt = self.body.get("prompt")
        return any(isinstance(p, dict) for p in (prompt if isinstance(prompt, list) else [prompt]))
