"""The items of a Responses request's input, and the chat messages that they become."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from engine.protocol.errors import Json
from gateway.dialects import chat_request as chat
from gateway.dialects.responses.tools import SEARCH, Tool, function_name, offers


class Text(BaseModel):
    type: Literal["input_text", "output_text", "text"]
    text: str


class Refusal(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Image(BaseModel):
    type: Literal["input_image"]
    image_url: str


Content = str | chat.Many[Annotated[Text | Refusal | Image, Field(discriminator="type")]]


class Message(BaseModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class Thought(BaseModel):
    text: str


class Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: chat.Many[Thought] | None = None
    summary: chat.Many[Thought] | None = None


class FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCall(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> Json:
        return {"input": self.input}


class SearchCall(BaseModel):
    type: Literal["tool_search_call"]
    call_id: str
    name: str = SEARCH
    namespace: str | None = None
    arguments: Any = None


class CallOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class MoreTools(BaseModel):
    """Tools that join the request's own. The output of a search also answers its call."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: chat.Many[Tool]


class HostedCall(BaseModel):
    """Left in a history by OpenAI's own servers, which kept the result."""

    type: Literal["web_search_call", "file_search_call", "image_generation_call"]


def _typed(item: Any) -> Any:
    """A message need not say that it is one."""
    return item | {"type": "message"} if isinstance(item, dict) and not item.get("type") else item


Item = Annotated[
    Message
    | Reasoning
    | FunctionCall
    | CustomCall
    | SearchCall
    | CallOutput
    | MoreTools
    | HostedCall,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


def _listed(sent: Any) -> Any:
    return [{"role": "user", "content": sent}] if isinstance(sent, str) else sent


T = TypeVar("T")
Input = Annotated[list[T], Field(fail_fast=True), BeforeValidator(_listed)]
"""A request's `input`, where a text stands for one message."""
_ITEMS = TypeAdapter(list[Item])


def as_input(output: list[Json]) -> list[Json]:
    """Only what a later prompt needs of a response's items. Log-probabilities would dwarf it."""
    return list(_ITEMS.dump_python(_ITEMS.validate_python(output), by_alias=True))


def chat_messages(items: Iterable[Item]) -> Iterator[Json]:
    for is_assistant, run in groupby(items, key=_is_from_assistant):
        if is_assistant:
            yield from _assistant_turn(run)
        else:
            yield from filter(None, map(_other_message, run))


def _is_from_assistant(item: Item) -> bool:
    if item.type == "message":
        return item.role == "assistant"
    return item.type == "reasoning" or item.type.endswith("_call")


def _assistant_turn(items: Iterable[Item]) -> list[Json]:
    """A reply's thinking, text and calls are separate items here, and one message to a template."""
    thoughts: list[str] = []
    parts, calls = [], []
    for item in items:
        if item.type == "message":
            parts += _parts(item.content)
        elif item.type == "reasoning":
            thoughts += (thought.text for thought in item.content or item.summary or ())
        elif isinstance(item, FunctionCall | CustomCall | SearchCall):
            name = function_name(item.name, item.namespace)
            calls.append(chat.tool_call(item.call_id, name, item.arguments or "{}"))
    return [chat.assistant_message(thoughts, parts, calls)] if thoughts or parts or calls else []


def _other_message(item: Item) -> Json | None:
    if item.type == "message":
        return chat.message("user" if item.role == "user" else "system", _parts(item.content))
    if isinstance(item, CallOutput):
        return chat.tool_message(item.call_id, _parts(item.output))
    if isinstance(item, MoreTools) and item.call_id:
        found = chat.as_text({"tools": [name for name, _ in offers(item.tools)]})
        return chat.tool_message(item.call_id, [chat.text_part(found)])
    return None


def _parts(content: Content) -> list[Json]:
    if isinstance(content, str):
        return [chat.text_part(content)]
    return [
        chat.image_part(part.image_url) if part.type == "input_image" else chat.text_part(part.text)
        for part in content
    ]
