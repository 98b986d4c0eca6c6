"""The fields of an OpenAI chat request that shape the prompt and the reply. Others are ignored."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)

from engine.models.templates import limits, schemas
from engine.protocol.errors import Json, invalid
from engine.protocol.options import MAX_MESSAGES, Fields

TOOL_NAME = re.compile(r"[\w.:/-]+")
TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "tool_reference": "name",
}

Schema = Annotated[Json, AfterValidator(schemas.within_limits)]


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise ValueError("each part needs a `type`")
    if kind not in TEXT_FIELDS:
        raise ValueError(
            f"this model reads text only, and cannot take a part of type {kind[:40]!r}. Images, "
            "audio and files need an upstream that supports them"
        )
    if not isinstance(text := part.get(TEXT_FIELDS[kind]), str):
        raise ValueError(f"a part of type {kind!r} needs a string `{TEXT_FIELDS[kind]}`")
    return text


def _joined(content: Any) -> Any:
    if isinstance(content, list):
        return "\n".join(map(_text_of, content))
    return "" if content is None else content


Text = Annotated[str, BeforeValidator(_joined)]


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json | None = None


class ToolCall(BaseModel):
    id: str | None = None
    function: CalledFunction


class Message(BaseModel):
    # Templates write the role between control tokens, so it is a word and nothing more.
    role: str = Field(pattern=r"^\w{1,64}$")
    content: Text = ""
    reasoning_content: Text = ""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None

    @field_validator("role")
    @classmethod
    def _developer_is_system(cls, role: str) -> str:
        return "system" if role == "developer" else role

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set & {"content", "reasoning_content", "tool_calls"}:
            raise ValueError("a message needs `content` or `tool_calls`")
        return self


class Function(BaseModel):
    name: str = Field(pattern=f"^{TOOL_NAME.pattern}$", max_length=limits.MAX_TOOL_NAME_CHARS)
    description: Text = ""
    parameters: Schema | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(BaseModel):
    name: str


class NamedChoice(BaseModel):
    function: FunctionName


class NamedSchema(BaseModel):
    body: Schema | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class ReplyRequest(Fields):
    """The fields that say what a reply may be."""

    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: NamedChoice | str = "auto"
    parallel_tool_calls: StrictBool = True
    response_format: ResponseFormat = ResponseFormat(schema=None)
    json_schema: Schema | None = None
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"] = "auto"

    @field_validator("tool_choice")
    @classmethod
    def _is_a_mode(cls, choice: NamedChoice | str) -> NamedChoice | str:
        if isinstance(choice, str) and choice not in {"auto", "none", "required"}:
            raise ValueError('expected "auto", "none", "required" or a function')
        return choice

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def callable_tools(self) -> dict[str, Json]:
        """The parameters of each tool that the reply may call, by name."""
        tools = {tool.function.name: tool.function.parameters or {} for tool in self.tools}
        if isinstance(self.tool_choice, NamedChoice):
            name = self.tool_choice.function.name
            tools = {name: tools[name]} if name in tools else {}
        if self.must_call and not tools:
            raise invalid("tool_choice", "it asks for a tool that is not in `tools`")
        return {} if self.tool_choice == "none" else tools

    def answer_schema(self) -> Json | None:
        """The schema that the reply's content must follow. An empty one means any object."""
        wanted = self.response_format
        if wanted.type == "text":
            return self.json_schema
        return (wanted.json_schema or wanted).body or self.json_schema or {}


class ChatRequest(ReplyRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    chat_template_kwargs: Json = {}
    reasoning_effort: str = Field("", pattern=r"^[\w-]{0,32}$")
    add_generation_prompt: StrictBool | None = None
    continue_final_message: Literal[True, False, "content", "reasoning_content"] | None = None

    @field_validator("chat_template_kwargs")
    @classmethod
    def _thinking_is_a_flag(cls, kwargs: Json) -> Json:
        # The string "false" is true to a template.
        if not isinstance(kwargs.get("enable_thinking", False), bool):
            raise ValueError("`enable_thinking` must be true or false")
        return kwargs

    def prefill(self) -> Message | None:
        """The final assistant message, when the reply continues it. Unless told, it does."""
        last = self.messages[-1]
        can_continue = last.role == "assistant" and not last.tool_calls
        if self.continue_final_message is None:
            return last if can_continue and self.add_generation_prompt is None else None
        if not self.continue_final_message:
            return None
        if self.add_generation_prompt:
            raise invalid("continue_final_message", "it rules out `add_generation_prompt`")
        if not can_continue:
            raise invalid(
                "continue_final_message",
                "the last message must be the assistant's, with no tool calls",
            )
        return last
