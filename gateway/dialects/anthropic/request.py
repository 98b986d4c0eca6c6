"""A Messages request, and the chat request that it becomes."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from engine.protocol.errors import Json
from engine.protocol.options import MAX_MESSAGES, MAX_STOP_LENGTH, MAX_STOP_STRINGS, Count
from gateway.dialects import chat_request as chat
from gateway.dialects.anthropic.content import Message, Text, chat_messages

TOOL_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class Tool(BaseModel):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None

    @property
    def is_built_in(self) -> bool:
        """Anthropic's own tools, such as web search, come with no schema to show a model."""
        return self.input_schema is None and self.type not in (None, "custom")


class ToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('`name` goes with the type "tool", which needs it')
        return self


class ThinkingConfig(BaseModel):
    type: str
    budget_tokens: Count | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    body: Json = Field(alias="schema")


class OutputConfig(BaseModel):
    effort: chat.Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(chat.ClientRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: str | chat.Many[Text] = ""
    max_tokens: Annotated[Count, Field(ge=0)] | None = None
    stop_sequences: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field(
        [], max_length=MAX_STOP_STRINGS
    )
    tools: chat.Many[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """Where the beta had `output_config.format`."""

    def chat_body(self, sent: Json) -> Json:
        thinking, output = self.thinking, self.output_config.format or self.output_format
        thinks = thinking.type != "disabled" if thinking else None
        fields = {
            "model": self.model,
            "messages": [*chat_messages(self.system, self.messages)],
            **self._tool_fields(),
            "response_format": output and chat.json_format(output.body),
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences or None,
            "reasoning_effort": self.output_config.effort,
            "thinking_budget_tokens": thinking and thinking.budget_tokens,
            "stream": self.stream,
            # The first event has the prompt's token counts, and only the timings come that early.
            "timings_per_token": self.stream or None,
        }
        return chat.backend_body(sent, fields, thinks=thinks)

    def _tool_fields(self) -> Json:
        tools = [
            chat.function_tool(tool.name, tool.description, tool.input_schema)
            for tool in self.tools
            if not tool.is_built_in
        ]
        choice = self.tool_choice
        parallel = not choice.disable_parallel_tool_use
        return chat.tool_fields(tools, TOOL_MODES[choice.type], choice.name, parallel)
