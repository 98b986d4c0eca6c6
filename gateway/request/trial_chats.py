"""Small histories that show whether a template needs a repair. Each text in them is a probe."""

import re
from collections.abc import Callable
from operator import eq, ne
from typing import NamedTuple

import orjson

from engine.protocol.errors import Json

PROBE = re.compile(r"probe\d\d")
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
ABOUT = "Tries things"
NAMES = ("find", "fetch")
# With "none", a backend writes the tools into the prompt but need not be able to parse a call.
TOOLS = {
    "tools": [
        {
            "type": "function",
            "function": {"name": n, "description": ABOUT, "parameters": PARAMETERS},
        }
        for n in NAMES
    ],
    "tool_choice": "none",
}
THOUGHTFUL_PREFILL = {"role": "assistant", "content": "probe98", "reasoning_content": "probe99"}


class Trial(NamedTuple):
    repair: str
    messages: list[Json]
    against: tuple[Callable[[str, str], bool], list[Json]] | None = None
    """Another history, and how the two prompts must compare."""
    unless: str = ""
    """A repair that leaves nothing for this one to do."""
    keeps_order: bool = False
    shows: slice = slice(None)
    """The probes that matter."""

    depends_on_tools: bool = False
    """It is tried with tools and without. Any other is tried once, and that stands for both."""

    @property
    def has_calls(self) -> bool:
        return any(message.get("tool_calls") for message in self.messages)

    def is_whole(self, prompt: str) -> bool:
        wanted = PROBE.findall(orjson.dumps(self.messages).decode())[self.shows]
        places = [prompt.find(probe) for probe in wanted]
        is_printed_raw = re.search(r"""text\\?['"]: ?\\?['"]probe""", prompt)
        is_in_order = not self.keeps_order or places == sorted(places)
        return bool(prompt) and -1 not in places and is_in_order and not is_printed_raw


def chat(*turns: str | Json) -> list[Json]:
    """A role stands for a message with a probe. Each `?` in a message becomes one too."""
    messages = [{"role": t, "content": "?"} if isinstance(t, str) else t for t in turns]
    numbers = iter(range(100))
    text = re.sub(r"\?", lambda _: f"probe{next(numbers):02}", orjson.dumps(messages).decode())
    return list(orjson.loads(text))


def _call(number: int = 0, arguments: str = '{"key": "?"}', id_: str = "") -> Json:
    function = {"name": NAMES[number % 2], "arguments": arguments}
    return {"id": id_ or f"trialid0{number}", "type": "function", "function": function}


def _calling(*calls: Json, **fields: str) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": list(calls), **fields}


def _result(number: int = 0, id_: str = "") -> Json:
    call = _call(number, id_=id_)
    name = call["function"]["name"]
    return {"role": "tool", "content": "?", "tool_call_id": call["id"], "name": name}


def _in_parts(message: Json) -> Json:
    return message | {"content": [{"type": "text", "text": "?"}] * 2}


def _nameless(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "name"}


def _has_no_gap(nameless: str, named: str) -> bool:
    """A template may have a word of its own for a missing name, but not a blank."""
    return nameless == named or nameless.replace(NAMES[0], "") != named.replace(NAMES[0], "")


U, A, S = "user", "assistant", "system"
CALL, RESULT, TWO_CALLS = _calling(_call()), _result(), _calling(_call(0), _call(1))
AS_TEXT = "tool_calls"
LONG_ID = "call_0123456789-abcdef"
EMPTY = {"role": A, "content": ""}
NULLS = dict.fromkeys(["reasoning_content", "tool_calls", "name"])
REFUSAL = {"role": A, "content": [{"type": "refusal", "refusal": "?"}]}

THOUGHTFUL = {"role": A, "content": "?", "reasoning_content": "Hm"}
ODD_ARGUMENTS = [
    message
    for number, arguments in enumerate(["", '{"key": "?', '["?"]'])
    for message in (_calling(_call(number, arguments)), _result(number))
]
FIRST, SECOND = _nameless(_result(0)), _nameless(_result(1))

# Each round's histories get the repairs that the earlier rounds found, so they fail for one reason.
# Older llama-servers take up to a tenth of a second for each.
ROUNDS = [
    [Trial("system_role", chat(S, U)), Trial("no_thinking", chat(U, A, U))],
    [
        Trial("tool_calls", chat(U, CALL, RESULT), shows=slice(2), depends_on_tools=True),
        Trial("old_thinking", chat(U, THOUGHTFUL, U)),
        Trial("two_users", chat(U, U, A, U, U)),
        Trial("two_replies", chat(U, A, A, U)),
        Trial("second_system", chat(S, "developer", U), keeps_order=True),
        Trial("null_fields", chat(U, {"role": A, "content": "?"} | NULLS, U)),
        Trial("refusal_part", chat(U, REFUSAL, U)),
        Trial("empty_message", chat(U, EMPTY, EMPTY | {"role": U}, A, U)),
        Trial("empty_prefill", chat(U, EMPTY), against=(eq, chat(U))),
        Trial("content_parts", chat(*(_in_parts({"role": role}) for role in (S, U, A, U)))),
        Trial("no_user", chat(S), depends_on_tools=True),
        Trial("greeting", chat(A, U), against=(ne, chat(U, U)), depends_on_tools=True),
    ],
    [
        Trial("tool_role", chat(U, CALL, RESULT), depends_on_tools=True),
        Trial("two_prefills", chat(U, A, A), unless="two_replies"),
    ],
    [
        Trial("user_after_result", chat(U, CALL, RESULT, U), unless="tool_role"),
        Trial("system_in_tool_loop", chat(S, U, CALL, RESULT), unless="tool_role"),
        Trial("content_parts", chat(U, CALL, _in_parts(RESULT)), unless="tool_role"),
        Trial(
            "result_name",
            chat(U, CALL, FIRST),
            against=(_has_no_gap, chat(U, CALL, RESULT)),
            unless="tool_role",
        ),
        Trial(
            "call_id", chat(U, _calling(_call(id_=LONG_ID)), _result(id_=LONG_ID)), unless=AS_TEXT
        ),
        Trial("call_arguments", chat(U, *ODD_ARGUMENTS), unless=AS_TEXT),
        Trial("several_calls", chat(U, TWO_CALLS, RESULT, _result(1)), unless=AS_TEXT),
        Trial("text_with_call", chat(U, _calling(_call(), content="?"), RESULT), unless=AS_TEXT),
    ],
    [
        Trial(
            "late_system",
            chat(S, U, S, A, "developer", U, CALL, RESULT, S, A, U, S),
            keeps_order=True,
        ),
        Trial(
            "stray_result",
            chat(U, RESULT, A, U, _calling(_call(1)), U, _result(1)),
            unless="tool_role",
        ),
        Trial(
            "result_order",
            chat(U, TWO_CALLS, SECOND, FIRST),
            against=(ne, chat(U, TWO_CALLS, FIRST, SECOND)),
            unless="several_calls",
        ),
        Trial("text_with_thinking", chat(U, CALL | THOUGHTFUL, RESULT), unless=AS_TEXT),
    ],
]
