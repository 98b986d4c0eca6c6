"""The repairs, under the names that the metrics give them.

None looks further ahead than the results of a call, so a longer history keeps the start that a
shorter one was given. Only `no_user` and `system_in_tool_loop` cannot promise that.
"""

from collections.abc import Callable, Collection
from typing import Any

from engine.protocol.errors import Json
from gateway.request.fitting import content, tool_calls, turns

# In this order, since one repair may leave work for a later one.
REPAIRS: list[tuple[str, Callable[[list[Json]], list[Json]]]] = [
    ("null_fields", content.drop_null_fields),
    ("refusal_part", content.refusals_as_text),
    ("old_thinking", content.drop_thinking),
    ("second_system", turns.merge_leading_system),
    ("late_system", turns.inline_late_system),
    ("system_role", turns.system_as_user),
    ("call_arguments", tool_calls.complete_arguments),
    ("stray_result", tool_calls.gather_results),
    ("result_order", tool_calls.order_results),
    ("result_name", tool_calls.name_results),
    ("call_id", tool_calls.shorten_ids),
    ("tool_calls", tool_calls.calls_as_text),
    ("tool_role", tool_calls.results_as_text),
    ("two_replies", turns.merge_replies),
    ("several_calls", tool_calls.split_calls),
    ("text_with_call", tool_calls.split_text_from_calls),
    ("text_with_thinking", tool_calls.text_into_thinking),
    ("two_replies", turns.part_replies),
    ("user_after_result", turns.answer_results),
    ("two_users", turns.merge_users),
    ("greeting", turns.open_with_user),
    ("no_user", turns.add_missing_user),
    ("system_in_tool_loop", turns.keep_system_in_tool_loop),
    ("content_parts", content.join_parts),
    ("empty_message", content.fill_empty_messages),
    ("no_thinking", content.fill_missing_thinking),
]


def repair(messages: list[Json], needed: Collection[str]) -> tuple[list[Json], list[str]]:
    """The new history, and the names of the repairs that changed something."""
    made = []
    for name, change in REPAIRS:
        if name in needed and (changed := change(messages)) != messages:
            messages = changed
            made.append(name)
    return messages, list(dict.fromkeys(made))


def is_well_formed(message: Json) -> bool:
    """The repairs count on this. Anything else goes on as it is, for the backend to refuse."""
    if len(message) == 2 and type(message.get("content")) is type(message.get("role")) is str:
        return True
    said, calls = message.get("content"), message.get("tool_calls")
    return (
        isinstance(message.get("role"), str)
        and (all(map(_is_part, said)) if isinstance(said, list) else _is_text(said))
        and (calls is None or (isinstance(calls, list) and all(map(_is_call, calls))))
        and _is_text(message.get("reasoning_content"))
        and _is_text(message.get("tool_call_id"))
        and (said is not None or message["role"] == "assistant")
    )


def _is_text(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
        return False
    return kind not in ("text", "refusal") or isinstance(part.get(kind), str)


def _is_call(call: Any) -> bool:
    if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
        return False
    arguments = function.get("arguments")
    return (
        isinstance(function.get("name"), str)
        and _is_text(call.get("id"))
        and (_is_text(arguments) or isinstance(arguments, dict))
    )
