"""Anthropic's content blocks, and the chat messages that they become."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from engine.protocol.errors import Json
from gateway.dialects import chat_request as chat

ByType = Field(discriminator="type")


class Text(BaseModel):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return chat.text_part(self.text)


class InlineImage(BaseModel):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class LinkedImage(BaseModel):
    type: Literal["url"]
    url: str


class Image(BaseModel):
    type: Literal["image"]
    source: Annotated[InlineImage | LinkedImage, ByType]

    def part(self) -> Json:
        return chat.image_part(self.source.url)


class PlainText(BaseModel):
    type: Literal["text"]
    data: str


class Document(BaseModel):
    """Plain text only: no backend reads a PDF."""

    type: Literal["document"]
    source: PlainText
    title: str | None = None
    context: str | None = None

    def part(self) -> Json:
        return _lines(self.title, self.context, self.source.data)


class SearchResult(BaseModel):
    type: Literal["search_result"]
    title: str
    source: str
    content: chat.Many[Text]

    def part(self) -> Json:
        return _lines(self.title, self.source, *(block.text for block in self.content))


class ToolReference(BaseModel):
    """What a tool search found. The model is shown every tool anyway, so the name is enough."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return chat.text_part(self.tool_name)


Part = Text | Image | Document | SearchResult | ToolReference


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | chat.Many[Annotated[Part, ByType]] | None = None


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class Thinking(BaseModel):
    type: Literal["thinking"]
    thinking: str


class Opaque(BaseModel):
    """Left in a history by Anthropic's own servers, which alone can read it."""

    type: Literal[
        "redacted_thinking", "server_tool_use", "web_search_tool_result", "web_fetch_tool_result"
    ]


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | chat.Many[Annotated[Part | ToolResult | ToolUse | Thinking | Opaque, ByType]]


def chat_messages(system: str | list[Text], messages: list[Message]) -> Iterator[Json]:
    if system:
        # Blocks stay apart, so that one of them can be dropped later.
        yield {"role": "system", "content": system if isinstance(system, str) else _parts(system)}
    # This API counts consecutive messages of one role as one turn.
    for role, turn in groupby(messages, key=lambda message: message.role):
        yield from _turn(role, turn)


def _turn(role: str, messages: Iterable[Message]) -> list[Json]:
    """Tool results come first: templates expect them right after the calls."""
    thoughts, parts, calls, results = [], [], [], []
    for message in messages:
        if isinstance(message.content, str):
            parts.append(chat.text_part(message.content))
            continue
        for block in message.content:
            if block.type == "tool_result":
                results.append(chat.tool_message(block.tool_use_id, _parts(block.content or "")))
            elif block.type == "tool_use":
                calls.append(chat.tool_call(block.id, block.name, block.input))
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif not isinstance(block, Opaque):
                parts.append(block.part())
    if role == "assistant":
        return [chat.assistant_message(thoughts, parts, calls), *results]
    return results if results and not parts else [*results, chat.message(role, parts)]


def _parts(content: str | Iterable[Part]) -> list[Json]:
    return [chat.text_part(content)] if isinstance(content, str) else [b.part() for b in content]


def _lines(*lines: str | None) -> Json:
    return chat.text_part("\n".join(filter(None, lines)))
