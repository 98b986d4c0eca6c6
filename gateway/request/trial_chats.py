"""Small histories that show whether a template needs a repair. Each text in them is a probe."""

import re
from typing import NamedTuple

import orjson

from engine.protocol.errors import Json

PROBE = re.compile(r"probe\d\d")
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
NAMES = ("find", "fetch")
# With "none", a backend writes the tools into the prompt but need not be able to parse a call.
TOOLS = {
    "tools": [
        {"type": "function", "function": {"name": n, "description": n, "parameters": PARAMETERS}}
        for n in NAMES
    ],
    "tool_choice": "none",
}
THOUGHTFUL_PREFILL = {"role": "assistant", "content": "probe98", "reasoning_content": "probe99"}


class Trial(NamedTuple):
    repair: str
    messages: list[Json]
    unlike: list[Json] | None = None
    """A history that means something else, and so must give another prompt."""
    unless: str = ""
    """A repair that leaves nothing for this one to do."""
    keeps_order: bool = False
    shows: str = ""
    """The probes that matter, if not all do."""

    def is_whole(self, prompt: str) -> bool:
        wanted = PROBE.findall(self.shows or orjson.dumps(self.messages).decode())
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


U, A, S = "user", "assistant", "system"
CALL, RESULT, TWO_CALLS = _calling(_call()), _result(), _calling(_call(0), _call(1))
LONG_ID = "call_0123456789-abcdef"
EMPTY = {"role": A, "content": ""}
NULLS = dict.fromkeys(["reasoning_content", "tool_calls", "name"])
REFUSAL = {"role": A, "content": [{"type": "refusal", "refusal": "?"}]}

# Each round's histories get the repairs that the earlier rounds found, so they fail for one reason.
ROUNDS = [
    [Trial("system_role", chat(S, U)), Trial("no_thinking", chat(U, A, U))],
    [Trial("tool_calls", chat(U, CALL, RESULT), shows="probe01")],
    [
        Trial("tool_role", chat(U, CALL, RESULT)),
        Trial("two_users", chat(U, U, A, U, U)),
        Trial("second_system", chat(S, "developer", U), keeps_order=True),
        Trial("null_fields", chat(U, {"role": A, "content": "?"} | NULLS, U)),
        Trial("refusal_part", chat(U, REFUSAL, U)),
        Trial("empty_message", chat(U, EMPTY, EMPTY | {"role": U}, A, U)),
        Trial("no_user", chat(S)),
        Trial("greeting", chat(S, A, U), unlike=chat(S, U, U)),
    ],
    [
        Trial("two_replies", chat(U, A, A, U)),
        Trial("user_after_result", chat(U, CALL, RESULT, U), shows="probe03"),
        Trial("system_in_tool_loop", chat(S, U, CALL, RESULT)),
        Trial(
            "late_system",
            chat(S, U, S, A, "developer", U, CALL, RESULT, S, A, U, S),
            keeps_order=True,
        ),
        Trial(
            "content_parts",
            chat(*(_in_parts({"role": r}) for r in (S, U, A, U)), CALL, _in_parts(RESULT)),
            shows="".join(f"probe{n:02}" for n in range(2, 11)),
        ),
        Trial(
            "call_id",
            chat(U, _calling(_call(id_=LONG_ID)), _result(id_=LONG_ID)),
            unless="tool_calls",
        ),
        Trial(
            "call_arguments",
            chat(
                U,
                _calling(_call(0, "")),
                RESULT,
                _calling(_call(1, '{"key": "?')),
                _result(1),
                _calling(_call(2, '["?"]')),
                _result(2),
            ),
            unless="tool_calls",
        ),
        Trial("result_name", chat(U, CALL, _nameless(RESULT)), unless="tool_role"),
        Trial("several_calls", chat(U, TWO_CALLS, RESULT, _result(1)), unless="tool_calls"),
        Trial(
            "text_with_call", chat(U, _calling(_call(), content="?"), RESULT), unless="tool_calls"
        ),
    ],
    [
        Trial("two_prefills", chat(U, A, A)),
        Trial(
            "stray_result",
            chat(U, RESULT, A, U, _calling(_call(1)), U, _result(1)),
            unless="tool_role",
        ),
        Trial(
            "result_order",
            chat(U, TWO_CALLS, _nameless(_result(1)), _nameless(RESULT)),
            unlike=chat(U, TWO_CALLS, _nameless(RESULT), _nameless(_result(1))),
        ),
        Trial(
            "text_with_thinking",
            chat(U, _calling(_call(), content="?", reasoning_content="Hm"), RESULT),
            unless="tool_calls",
        ),
    ],
]
