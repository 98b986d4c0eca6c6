"""The made-up messages, and the shapes in which templates want them."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from engine.protocol.errors import Json, RequestError

ASKED, TEXT, THOUGHT, VALUE = "trial_question", "trial_text", "trial_thought", "trial_value"
NAME, KEY, OTHER_KEY, CALL_ID = "trial_tool", "trial_key", "trial_other", "trialcall"
QUESTION = {"role": "user", "content": ASKED}
SYSTEM = {"role": "system", "content": VALUE}
PROPERTIES = {key: {"type": "string", "description": ""} for key in (KEY, OTHER_KEY)}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOL = {"type": "function", "function": {"name": NAME, "description": "", "parameters": PARAMETERS}}
THINKING_FIELDS = (
    "reasoning_content",
    "thinking",
    "reasoning",
    "thought",
    "tool_plan",
    "parts",
    "blocks",
)


@dataclass(frozen=True)
class Style:
    """What a template needs of an assistant's message before it will write all of it."""

    thinking_field: str = "reasoning_content"
    needs_thinking: bool = False
    no_content: bool = False
    text_arguments: bool = False
    null_if_empty: bool = False

    def message(self, content: Any, thought: str, calls: list[Json]) -> Json:
        message: Json = {"role": "assistant", "content": content}
        if calls:
            is_null = self.no_content or (self.null_if_empty and not content)
            message |= {"content": None if is_null else content, "tool_calls": calls}
        if self.thinking_field == "blocks":  # once one message has them, all must
            thoughts = [{"type": "thoughts", "text": thought}] * bool(thought)
            texts = [{"type": "response", "text": content}] * bool(content)
            return message | {"content": {"blocks": thoughts + texts}}
        if not (thought or self.needs_thinking):
            return message
        if self.thinking_field == "parts":
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": content}]
            return message | {"content": parts}
        return message | {"reasoning_content": thought, self.thinking_field: thought}


@dataclass(frozen=True)
class Trials:
    render: Callable[[Json], str]
    style: Style = Style()

    def whole(self, messages: list[Json], **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self.render({"messages": messages, "add_generation_prompt": True} | variables)
        except RequestError:
            return ""

    def prompt(self, *, thinks: bool) -> str:
        """What follows the question, up to where the model starts to write."""
        return self._after_question([QUESTION], enable_thinking=thinks)

    def reply(self, content: str = "", thought: str = "", *calls: Json) -> str:
        """What follows the question, if it got this reply. Each call is given as its arguments."""
        spelled = map(json.dumps, calls) if self.style.text_arguments else calls
        functions = ({"name": NAME, "arguments": arguments} for arguments in spelled)
        made = [{"id": CALL_ID, "type": "function", "function": one} for one in functions]
        messages = [QUESTION, self.style.message(content, thought, made)]
        return self._after_question(messages, add_generation_prompt=False, enable_thinking=True)

    def _after_question(self, messages: list[Json], **variables: Any) -> str:
        return self.whole(messages, tools=[TOOL], **variables).partition(ASKED)[2]
