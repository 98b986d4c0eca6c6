"""Responses has several kinds of tool, and a chat model knows one. Each is shown as a function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from engine.protocol.errors import Json
from gateway.dialects import chat_request as chat

SEARCH = "tool_search"
MAX_NAME_LENGTH = 256  # a namespace's is repeated for each of its tools
CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]
CALL_TYPES: dict[str, CallType] = {
    "function": "function_call",
    "custom": "custom_tool_call",
    SEARCH: "tool_search_call",
}
FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputFormat(BaseModel):
    definition: str | None = None


class Tool(BaseModel):
    type: str
    name: str = Field("", max_length=MAX_NAME_LENGTH)
    description: str | None = None
    parameters: Json | None = None
    format: InputFormat | None = None
    execution: str | None = None
    tools: chat.Many["Tool"] = []

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError(f"a tool of type {self.type} needs a `name`")
        return self


@dataclass(frozen=True)
class Offer:
    """A tool that the model may call, and how the client expects to hear of the call."""

    call_type: CallType
    name: str
    namespace: str | None
    definition: Json


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def offers(tools: Iterable[Tool], namespace: str | None = None) -> Iterator[tuple[str, Offer]]:
    """By function name. Tools that OpenAI's servers run, such as web search, are left out."""
    for tool in tools:
        if tool.type == "namespace":
            yield from offers(tool.tools, tool.name)
        elif tool.type in CALL_TYPES and (tool.type != SEARCH or tool.execution == "client"):
            name = function_name(tool.name or SEARCH, namespace)
            yield name, Offer(CALL_TYPES[tool.type], tool.name, namespace, _definition(name, tool))


def _definition(name: str, tool: Tool) -> Json:
    if tool.type != "custom":
        return chat.function_tool(name, tool.description, tool.parameters)
    description = tool.description or ""
    if grammar := tool.format and tool.format.definition:
        description += f"\n\n`input` must follow this grammar:\n{grammar}"
    return chat.function_tool(name, description, FREE_TEXT)
