"""A model's chat template, and what it turns out to support when it is tried."""

import json
from dataclasses import replace
from itertools import product

from jinja2 import TemplateError

from engine.models.templates import sandbox
from engine.models.templates.derivation.calls import find_calls
from engine.models.templates.derivation.thinking import find_answer, find_thinking, without
from engine.models.templates.derivation.trials import (
    ASKED,
    CALL_ID,
    KEY,
    NAME,
    QUESTION,
    SYSTEM,
    TEXT,
    THINKING_FIELDS,
    THOUGHT,
    TOOL,
    VALUE,
    Style,
    Trials,
)
from engine.models.templates.reply import ReplyShape, Start
from engine.models.templates.request import ReplyRequest
from engine.protocol.errors import Json, RequestError, StartupError


class ChatTemplate:
    def __init__(self, source: str, *, bos: str, eos: str) -> None:
        try:
            self._compiled = sandbox.compile_template(source)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise StartupError(f"The chat template does not compile: {_summary(error)}") from None
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._wants_tools_as_text = "+ functions " in source  # FireFunction's
        self.style = _find_style(Trials(self.render))
        self._trials = trials = Trials(self.render, self.style)

        in_parts = QUESTION | {"content": [{"type": "text", "text": ASKED}]}
        reads_strings = ASKED in trials.whole([QUESTION])
        self.needs_parts = not reads_strings and ASKED in trials.whole([in_parts])
        self.lacks_system_role = reads_strings and VALUE not in trials.whole([SYSTEM, QUESTION])
        self.lists_tools = NAME in trials.whole([QUESTION], tools=[TOOL])
        self.frame = trials.whole([QUESTION], add_generation_prompt=False)
        """A user's turn, with the markers that begin and end a message."""

        self.thinking = find_thinking(trials, source)
        self.answer, turn_start = find_answer(trials, self.thinking)
        self.tool_format = find_calls(
            trials, lambda text: without(self.thinking, text).removeprefix(turn_start)
        )
        cases = product((False, True), repeat=2)
        self._after_reply = {case: self._try_a_reply(*case) for case in cases}

    def render(self, variables: Json) -> str:
        if self._wants_tools_as_text:
            tools = json.dumps(variables.get("tools", []), ensure_ascii=False, indent=2)
            variables = {"functions": tools, "datetime": ""} | variables
        try:
            return sandbox.render(self._compiled, variables | self._tokens)
        except Exception as error:  # a template is a program, and fails in any way that one can
            message = f"The model's chat template cannot render this request: {_summary(error)}"
            raise RequestError(message, param="messages", code="template_error") from None

    def start_after(self, prompt: str) -> Start:
        thinking, ending = self.thinking, prompt.rstrip()
        if thinking is None:
            return Start.ANSWERING
        opening, closing = thinking.opening.strip(), thinking.closing.strip()
        # Where an answer has a header, the text that closes thinking may also begin every reply.
        is_empty_thought = ending.removesuffix(closing).rstrip().endswith(opening)
        if ending.endswith(closing) and (is_empty_thought or not self.answer.opening):
            return Start.ANSWERING
        return Start.THINKING if ending.endswith(opening) else Start.MAY_THINK

    def shape(self, request: ReplyRequest, start: Start, prompt: str) -> ReplyShape:
        tools, opening = request.callable_tools(), self.thinking.opening if self.thinking else ""
        marker = opening.rstrip()
        return ReplyShape(
            start=start,
            padding=opening.removeprefix(marker) if prompt.endswith(marker) else "",
            thinking=self.thinking,
            answer=self.answer,
            splits_thinking=request.reasoning_format != "none",
            calls=self.tool_format if tools else None,
            tools=tools,
            must_call=request.must_call,
            parallel_calls=request.parallel_tool_calls and isinstance(request.tool_choice, str),
            answer_schema=request.answer_schema(),
        )

    def after_reply(self, is_padded: bool, has_tools: bool) -> str | None:
        """The text between a reply and the next question. None if the history gets rewritten."""
        return self._after_reply[is_padded, has_tools]

    def findings(self) -> str:
        spec, thinking = self.tool_format, self.thinking
        calls = f"tool calls as {spec.begin + spec.spellings[0]!r}" if spec else "no tool calls"
        thoughts = f"thinking in {thinking.opening.strip()!r}" if thinking else "no thinking"
        return f"Its template has {calls}, and {thoughts}."

    def _try_a_reply(self, is_padded: bool, has_tools: bool) -> str | None:
        history = [QUESTION] if self.lacks_system_role else [SYSTEM, QUESTION]
        reply, tools = f" {TEXT} " if is_padded else TEXT, {"tools": [TOOL]} if has_tools else {}
        turn = [{"role": "assistant", "content": reply}, {"role": "user", "content": CALL_ID}]
        before = self._trials.whole(history, **tools) + reply
        after = self._trials.whole([*history, *turn], **tools)
        is_kept = after.startswith(before) and self.thinking is None
        return after.removeprefix(before).partition(CALL_ID)[0] if is_kept else None


def _find_style(trials: Trials) -> Style:
    def reply(style: Style, content: str, thought: str, *calls: Json) -> str:
        return replace(trials, style=style).reply(content, thought, *calls)

    call, flags = {KEY: VALUE}, product((False, True), repeat=3)
    styles = (Style(THINKING_FIELDS[0], *each) for each in flags)
    style = next((s for s in styles if VALUE in reply(s, "", "", call)), Style())
    null = replace(style, null_if_empty=True)  # where an empty text would be a part of its own
    with_null, with_text = ("".join(reply(one, "", "", call).split()) for one in (null, style))
    style = null if VALUE in with_null and len(with_null) < len(with_text) else style
    styles = (replace(style, thinking_field=field) for field in THINKING_FIELDS)
    for candidate in styles:
        shown = reply(candidate, TEXT, THOUGHT) + reply(candidate, "", THOUGHT, call)
        if THOUGHT in shown and f"'{THOUGHT}'" not in shown and f'"{THOUGHT}"' not in shown:
            return candidate
    return style


def _summary(error: Exception) -> str:
    return " ".join(str(error)[:500].split()) or type(error).__name__
