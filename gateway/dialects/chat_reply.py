"""Reads a backend's chat reply, whole or streamed, as a sequence of blocks."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import AliasChoices, AliasPath, BaseModel, Field, InstanceOf, ValidationError

from engine.protocol.errors import Json, RequestError
from engine.protocol.options import Count

Kind = Literal["thinking", "text", "call"]
Milliseconds = Annotated[float, Field(ge=-1, le=1e12)]
Vector = list[float] | InstanceOf[orjson.Fragment]
"""A large reply's vectors are not parsed."""


class BackendReply(BaseModel):
    @classmethod
    def read(cls, reply: Any) -> Self:
        try:
            return cls.model_validate(reply)
        except ValidationError as error:
            problem = RequestError.invalid(error).message
            raise RequestError(f"The backend's reply is malformed: {problem}", status=502) from None


class TokenCounts(BaseModel):
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    cached_tokens: Count = Field(
        0, validation_alias=AliasPath("prompt_tokens_details", "cached_tokens")
    )


class Timings(BaseModel):
    cache_n: Count = 0
    prompt_n: Count = 0
    predicted_n: Count = 0
    prompt_ms: Milliseconds | None = None
    predicted_ms: Milliseconds | None = None


class Row(BaseModel):
    index: int = 0
    embedding: Vector


class Vectors(BackendReply):
    data: list[Row] = Field(min_length=1)
    usage: TokenCounts = TokenCounts()


class _CallDelta(BaseModel):
    index: int | None = None
    id: str | None = None
    name: str | None = Field(None, validation_alias=AliasPath("function", "name"))
    arguments: str | None = Field(None, validation_alias=AliasPath("function", "arguments"))


def _at(*paths: str) -> Any:
    """A field found at the first of `paths` that exists. One flat model is the fastest to fill."""
    steps = [[int(s) if s.isdigit() else s for s in path.split(".")] for path in paths]
    aliases = [AliasPath(str(first), *rest) for first, *rest in steps]
    return Field(None, validation_alias=AliasChoices(*aliases))


def _in_message(name: str) -> Any:
    return _at(f"choices.0.delta.{name}", f"choices.0.message.{name}")


class _Chunk(BackendReply):
    model: str | None = None
    thinking: str | None = _in_message("reasoning_content")
    text: str | None = _in_message("content")
    calls: list[_CallDelta] | None = _in_message("tool_calls")
    logprobs: list[Json] | None = _at("choices.0.logprobs.content")
    finish_reason: str | None = _at("choices.0.finish_reason")
    stop_word: str | None = _at("choices.0.stopping_word")
    usage: TokenCounts | None = None
    timings: Timings | None = None


@dataclass(eq=False)
class Block:
    """A run of thinking or of text, or one tool call with its arguments as the text."""

    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json | None:
        """None if the call was cut short, or is not an object."""
        with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
            parsed = orjson.loads(self.text or "{}")
            orjson.dumps([[[[[parsed]]]]])  # orjson reads deeper than it can write inside an event
            return parsed if isinstance(parsed, dict) else None
        return None


class Transcript:
    """What the backend has said so far."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.logprobs: list[Json] = []
        self.model = ""
        self.stop_word = ""
        self.is_cut_short = False
        self.timings: Timings | None = None
        self._usage: TokenCounts | None = None
        self._calls: dict[int, Block] = {}

    @property
    def usage(self) -> TokenCounts:
        """Until the last chunk, and on llama.cpp's own routes, only the timings have the counts."""
        timings = self.timings or Timings()
        return self._usage or TokenCounts.model_construct(
            prompt_tokens=timings.cache_n + timings.prompt_n,
            completion_tokens=timings.predicted_n,
            cached_tokens=timings.cache_n,
        )

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def add(self, reply: Any) -> list[Block]:
        """Take in a chunk or a whole reply. Returns the blocks that it gave one more piece."""
        chunk = _Chunk.read(reply)
        self.model = chunk.model or self.model
        self.stop_word = chunk.stop_word or self.stop_word
        self.is_cut_short |= chunk.finish_reason == "length"
        self.timings = chunk.timings or self.timings
        self._usage = chunk.usage or self._usage
        self.logprobs += chunk.logprobs or ()
        grown = []
        if chunk.thinking:
            grown.append(self._extend("thinking", chunk.thinking))
        if chunk.text:
            grown.append(self._extend("text", chunk.text))
        if chunk.calls:
            grown += self._extend_calls(chunk.calls)
        return grown

    def _extend(self, kind: Kind, text: str) -> Block:
        if not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind, len(self.blocks)))
        self.blocks[-1].pieces.append(text)
        return self.blocks[-1]

    def _extend_calls(self, deltas: list[_CallDelta]) -> list[Block]:
        added: dict[Block, str] = {}
        for position, delta in enumerate(deltas):
            index = position if delta.index is None else delta.index
            if not (block := self._calls.get(index)):
                call_id = delta.id or new_id("call")
                block = Block("call", len(self.blocks), call_id, delta.name or "")
                self._calls[index] = block
                self.blocks.append(block)
            added[block] = added.get(block, "") + (delta.arguments or "")
        for block, text in added.items():
            block.pieces.append(text)
        return [*added]


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
