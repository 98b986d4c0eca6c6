"""Ollama's chat and generate requests, and the calls that they become."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    StrictBool,
    ValidationInfo,
    field_validator,
)

from engine.protocol.errors import Json
from engine.protocol.options import MAX_LOGPROBS, MAX_MESSAGES, Count, GenerationOptions
from gateway.dialects import chat_request as chat
from gateway.request import calls
from gateway.request.calls import Call

PASSED_OPTIONS = chat.EXTENSIONS | {"stop"}


class Options(GenerationOptions):
    """Most have llama.cpp's names. Those that size a model, such as `num_ctx`, are ignored."""

    num_predict: Annotated[int, Field(lt=2**31)] = -1
    num_keep: Count | None = None

    def translated(self, sent: Json) -> Json:
        passed = {
            name: value for name, value in chat.present(sent).items() if name in PASSED_OPTIONS
        }
        limit = self.num_predict if self.num_predict > 0 else None
        return {"max_tokens": limit, "n_keep": self.num_keep} | passed


class Generation(chat.ClientRequest):
    stream: bool = True
    options: Options = Field(default_factory=Options)
    format: Literal["", "json"] | Json = ""
    think: StrictBool | chat.Effort | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    truncate: bool = False

    @field_validator("options", mode="before")
    @classmethod
    def _null_is_absent(cls, options: Any) -> Any:
        return chat.present(options) if isinstance(options, dict) else options

    @property
    def answer_schema(self) -> Json | None:
        return {"type": "object"} if self.format == "json" else self.format or None

    def _chat_call(self, sent: Json, fields: Json) -> Call:
        schema = self.answer_schema
        fields["response_format"] = schema and chat.json_format(schema)
        if isinstance(self.think, str):
            fields["reasoning_effort"] = self.think
        if self.logprobs:
            fields |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        thinks = self.think if isinstance(self.think, bool) else None
        return Call(calls.CHAT, chat.backend_body(sent, fields | self._common(sent), thinks=thinks))

    def _common(self, sent: Json) -> Json:
        options = self.options.translated(sent.get("options") or {})
        return {"stream": self.stream, "truncation": "auto" if self.truncate else None} | options


class Tool(BaseModel):
    name: str = Field(validation_alias=AliasPath("function", "name"))
    description: str | None = Field(None, validation_alias=AliasPath("function", "description"))
    parameters: Json | None = Field(None, validation_alias=AliasPath("function", "parameters"))


class ToolCall(BaseModel):
    id: str | None = None
    name: str = Field(validation_alias=AliasPath("function", "name"))
    arguments: Json | str | None = Field(None, validation_alias=AliasPath("function", "arguments"))


class Message(BaseModel):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: chat.Many[str] | None = None
    tool_calls: chat.Many[ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class ChatRequest(Generation):
    messages: list[Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tools: chat.Many[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | None = Field(
        None, validation_alias=AliasChoices("tool_choice", AliasPath("options", "tool_choice"))
    )
    """Not Ollama's own. Its SDKs can send a field that they do not know only among the options."""

    def call(self, sent: Json) -> Call:
        tools = [chat.function_tool(t.name, t.description, t.parameters) for t in self.tools]
        fields = {"model": self.model, "messages": [*_chat_messages(self.messages)]}
        return self._chat_call(sent, fields | chat.tool_fields(tools, self.tool_choice, None, True))


class GenerateRequest(Generation):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: chat.Many[str] = []
    raw: bool = False
    template: Any = None
    context: Any = None

    @field_validator("template", "context")
    @classmethod
    def _is_unused(cls, value: Any) -> Any:
        if value:
            raise ValueError(
                "not supported. Use /api/chat, or send the whole prompt with raw: true"
            )
        return value

    @field_validator("raw")
    @classmethod
    def _raw_is_text(cls, raw: bool, info: ValidationInfo) -> bool:
        if raw and info.data.get("images"):
            raise ValueError("images need the chat template")
        return raw

    def call(self, sent: Json) -> Call:
        fields: Json = {"model": self.model}
        if not (self.raw or self.suffix):
            system = [{"role": "system", "content": self.system}] if self.system else []
            user = chat.message("user", _parts(self.prompt, self.images))
            return self._chat_call(sent, fields | {"messages": [*system, user]})
        if self.suffix:
            path = calls.INFILL
            fields |= {"input_prefix": self.prompt, "input_suffix": self.suffix, "prompt": ""}
        else:
            path = calls.NATIVE
            fields["prompt"] = self.prompt
        fields["json_schema"] = self.answer_schema
        fields["n_probs"] = max(1, self.top_logprobs) if self.logprobs else None
        return Call(path, chat.backend_body(sent, fields | self._common(sent)))


class _Unanswered:
    def __init__(self, made: list[Json]) -> None:
        names = {call["id"]: call["function"]["name"] for call in made}
        self.ids = set(names)
        self._last_first: dict[str | None, list[str]] = {None: [*reversed(names)]}
        for call_id, name in reversed(names.items()):
            self._last_first.setdefault(name, []).append(call_id)

    def first(self, name: str | None) -> str | None:
        waiting = self._last_first.get(name, [])
        while waiting and waiting[-1] not in self.ids:
            waiting.pop()
        return waiting[-1] if waiting else None


def _chat_messages(messages: list[Message]) -> Iterator[Json]:
    """Ollama's calls need no ids, and templates do: a result answers the first call of its name."""
    unanswered = _Unanswered([])
    for position, message in enumerate(messages):
        role, parts = message.role.lower(), _parts(message.content, message.images)
        if role == "assistant":
            made = [
                chat.tool_call(call.id or f"call_{position}_{i}", call.name, call.arguments or {})
                for i, call in enumerate(message.tool_calls or ())
            ]
            unanswered = _Unanswered(made)
            yield chat.assistant_message([message.thinking or ""], parts, made)
        elif role == "tool":
            call_id = message.tool_call_id or unanswered.first(message.tool_name)
            unanswered.ids.discard(call_id := call_id or f"call_{position}")
            yield chat.tool_message(call_id, parts)
        else:
            yield chat.message(role, parts)


def _parts(text: str | None, images: list[str] | None) -> list[Json]:
    # Ollama gives no media type. llama.cpp wants one, and then goes by the bytes.
    parts = [chat.image_part(f"data:image/jpeg;base64,{data}") for data in images or ()]
    return [*parts, chat.text_part(text)] if text else parts
