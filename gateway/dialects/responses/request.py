"""A Responses request, and the chat request that it becomes."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from engine.protocol.errors import Json, RequestError
from engine.protocol.options import MAX_LOGPROBS, MAX_MESSAGES, Count
from gateway.dialects import chat_request as chat
from gateway.dialects.responses.items import Input, Item, MoreTools, chat_messages
from gateway.dialects.responses.tools import Offer, Tool, function_name, offers


class NamedTool(BaseModel):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: chat.Many[Tool]


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    body: Json | None = Field(None, alias="schema")


class TextConfig(BaseModel):
    format: TextFormat | None = None


class ReasoningConfig(BaseModel):
    effort: chat.Effort | None = None


class ResponsesRequest(chat.ClientRequest):
    store: bool = True
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    instructions: str = ""
    earlier: list[Item] = []
    """The conversation that `previous_response_id` stands for. No client can set this."""
    input: Input[Item] = Field([], max_length=MAX_MESSAGES)
    tools: chat.Many[Tool] = []
    tool_choice: NamedTool | AllowedTools | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    max_output_tokens: Annotated[Count, Field(ge=0)] | None = None
    include: chat.Many[str] = []
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0

    @field_validator("conversation", "prompt", "background")
    @classmethod
    def _is_not_asked_for(cls, value: Any) -> Any:
        if value:
            raise ValueError(
                "this server has no conversation objects, saved prompts or background mode. Use "
                "`previous_response_id`, or send the whole conversation in `input`"
            )
        return value

    @model_validator(mode="after")
    def _has_items(self) -> Self:
        if not 0 < len(self.items) <= MAX_MESSAGES:
            message = f"input: needs 1 to {MAX_MESSAGES} items, with those of previous responses"
            raise RequestError(message, param="input")
        return self

    @property
    def items(self) -> list[Item]:
        return [*self.earlier, *self.input]

    @cached_property
    def offered(self) -> dict[str, Offer]:
        found = (tool for item in self.items if isinstance(item, MoreTools) for tool in item.tools)
        return dict(offers([*self.tools, *found]))

    def chat_body(self, sent: Json) -> Json:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        output = self.text.format or TextFormat(type="text", schema=None)
        fields = {
            "model": self.model,
            "messages": [*system, *chat_messages(self.items)],
            **self._tool_fields(),
            "response_format": None if output.type == "text" else chat.json_format(output.body),
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "stream": self.stream,
        }
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            fields |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        return chat.backend_body(sent, fields)

    def _tool_fields(self) -> Json:
        choice, names = self.tool_choice, [*self.offered]
        mode, chosen = "required", None
        if isinstance(choice, NamedTool):
            chosen = function_name(choice.name, choice.namespace)
        elif isinstance(choice, AllowedTools):
            allowed = {tool.name for tool in choice.tools}
            mode, names = choice.mode, [n for n in names if self.offered[n].name in allowed]
        else:
            mode = choice
        tools = [self.offered[name].definition for name in names]
        return chat.tool_fields(tools, mode, chosen, self.parallel_tool_calls)
