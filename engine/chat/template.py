"""A model's chat template, and what it turns out to support when it is tried."""

import json
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from jinja2 import TemplateError

from engine.chat import sandbox
from engine.chat.formats import THINKING, TOOL_FORMATS, ToolFormat
from engine.protocol.errors import Json, RequestError, StartupError

NAME, KEY, VALUE, TEXT, CALL_ID = (
    "trial_tool",
    "trial_key",
    "trial_value",
    "trial_text",
    "trialid01",
)
QUESTION = {"role": "user", "content": TEXT}
SYSTEM = {"role": "system", "content": VALUE}
PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": ""}}}
TOOL = {"type": "function", "function": {"name": NAME, "description": "", "parameters": PARAMETERS}}


class CallStyle(NamedTuple):
    """What a template needs of a message before it will write the message's calls."""

    no_content: bool
    text_arguments: bool


CALL_STYLES = [CallStyle(none, text) for none in (False, True) for text in (False, True)]


class ChatTemplate:
    def __init__(self, source: str, *, bos: str, eos: str) -> None:
        try:
            self._compiled = sandbox.compile_template(source)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise StartupError(f"The chat template does not compile: {_summary(error)}") from None
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self.thinking = next((style for style in THINKING if style.sign in source), None)

        in_parts = QUESTION | {"content": [{"type": "text", "text": TEXT}]}
        reads_strings = TEXT in self._try([QUESTION])
        self.needs_parts = not reads_strings and TEXT in self._try([in_parts])
        self.lacks_system_role = reads_strings and VALUE not in self._try([SYSTEM, QUESTION])
        self.lists_tools = NAME in self._try([QUESTION], tools=[TOOL])

        trials = ((style, _format_of(self._try_a_call(style))) for style in CALL_STYLES)
        found = ((style, spec) for style, spec in trials if spec)
        self.tool_format: ToolFormat | None
        self.call_style, self.tool_format = next(found, (CALL_STYLES[0], None))
        cases = product((False, True), repeat=2)
        self._after_reply = {case: self._try_a_reply(*case) for case in cases}

    def after_reply(self, is_padded: bool, has_tools: bool) -> str | None:
        """The text between a reply and the next question. None if the history gets rewritten."""
        return self._after_reply[is_padded, has_tools]

    def render(self, variables: Json) -> str:
        try:
            return sandbox.render(self._compiled, variables | self._tokens)
        except Exception as error:  # a template is a program, and fails in any way that one can
            message = f"The model's chat template cannot render this request: {_summary(error)}"
            raise RequestError(message, param="messages", code="template_error") from None

    def _try(self, messages: list[Json], **variables: list[Json]) -> str:
        try:
            return self.render({"messages": messages, "add_generation_prompt": True, **variables})
        except RequestError:
            return ""

    def _try_a_reply(self, is_padded: bool, has_tools: bool) -> str | None:
        history = [QUESTION] if self.lacks_system_role else [SYSTEM, QUESTION]
        reply, tools = f" {TEXT} " if is_padded else TEXT, {"tools": [TOOL]} if has_tools else {}
        turn = [{"role": "assistant", "content": reply}, {"role": "user", "content": CALL_ID}]
        before, after = self._try(history, **tools) + reply, self._try([*history, *turn], **tools)
        is_kept = after.startswith(before) and self.thinking is None
        return after.removeprefix(before).partition(CALL_ID)[0] if is_kept else None

    def _try_a_call(self, style: CallStyle) -> str:
        arguments = json.dumps({KEY: VALUE}) if style.text_arguments else {KEY: VALUE}
        function = {"name": NAME, "arguments": arguments}
        calls = [{"id": CALL_ID, "type": "function", "function": function}]
        messages: list[Json] = [
            QUESTION,
            {"role": "assistant", "content": None if style.no_content else "", "tool_calls": calls},
            {"role": "tool", "content": "", "tool_call_id": CALL_ID},
        ]
        return self._try(messages, tools=[TOOL])


def _format_of(rendered: str) -> ToolFormat | None:
    """The format that spells the trial call as the template did, or else does but for spacing."""
    views: list[Callable[[str], str]] = [str, lambda text: "".join(text.split())]
    for view in views:
        for spec in TOOL_FORMATS:
            if view(spec.spell(NAME, KEY, VALUE, CALL_ID)) in view(rendered):
                return spec
    return None


def _summary(error: Exception) -> str:
    return " ".join(str(error)[:500].split()) or type(error).__name__
