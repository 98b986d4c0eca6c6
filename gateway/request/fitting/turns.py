"""Repairs to the order of roles."""

from collections.abc import Callable
from itertools import groupby

from engine.protocol.errors import Json
from engine.protocol.messages import SYSTEM_ROLES, leading_system
from gateway.request.fitting.content import joined, split_prefill

SILENCE = {"role": "user", "content": ""}
GO_ON = {"role": "user", "content": "Go on."}
NOD = {"role": "assistant", "content": "OK."}


def merge_leading_system(messages: list[Json]) -> list[Json]:
    count = leading_system(messages)
    return [_merged(messages[:count]), *messages[count:]] if count else messages


def inline_late_system(messages: list[Json]) -> list[Json]:
    """Render a mid-list system message as user text. At the top, it would break every prefix."""
    count = leading_system(messages)
    result = messages[:count]
    for _, group in groupby(messages[count:], lambda m: m["role"] in ("user", *SYSTEM_ROLES)):
        run = list(group)
        if any(message["role"] in SYSTEM_ROLES for message in run):
            run = [_merged(run) | {"role": "user"}]
        result += run
    return result


def system_as_user(messages: list[Json]) -> list[Json]:
    count = leading_system(messages)
    if not count:
        return messages
    count += count < len(messages) and messages[count]["role"] == "user"
    return [_merged(messages[:count]) | {"role": "user"}, *messages[count:]]


def keep_system_in_tool_loop(messages: list[Json]) -> list[Json]:
    """Mistral Nemo writes the system prompt into the last question, but only if nothing follows."""
    history, _ = split_prefill(messages)
    users = [n for n, message in enumerate(history) if message["role"] == "user"]
    if messages[0]["role"] not in SYSTEM_ROLES or not users or users[-1] == len(history) - 1:
        return messages
    last = messages[users[-1]]
    content = joined([messages[0].get("content"), last.get("content")], "\n\n")
    return [*messages[1 : users[-1]], last | {"content": content}, *messages[users[-1] + 1 :]]


def open_with_user(messages: list[Json]) -> list[Json]:
    count = leading_system(messages)
    if count == len(messages) or messages[count]["role"] == "user":
        return messages
    return [*messages[:count], SILENCE, *messages[count:]]


def add_missing_user(messages: list[Json]) -> list[Json]:
    if any(message["role"] == "user" for message in messages):
        return messages
    count = leading_system(messages)
    return [*messages[:count], SILENCE, *messages[count:]]


def merge_users(messages: list[Json]) -> list[Json]:
    return _merge_runs(messages, lambda before, after: before["role"] == after["role"] == "user")


def merge_replies(messages: list[Json]) -> list[Json]:
    return _merge_runs(messages, _are_two_replies)


def part_replies(messages: list[Json]) -> list[Json]:
    return _put_between(messages, GO_ON, _are_two_replies)


def answer_results(messages: list[Json]) -> list[Json]:
    def is_interrupted(before: Json, after: Json) -> bool:
        is_in_loop = before["role"] == "tool" or bool(before.get("tool_calls"))
        return is_in_loop and after["role"] == "user"

    return _put_between(messages, NOD, is_interrupted)


def _are_two_replies(before: Json, after: Json) -> bool:
    return before["role"] == after["role"] == "assistant" and not before.get("tool_calls")


def _put_between(
    messages: list[Json], filler: Json, is_needed: Callable[[Json, Json], bool]
) -> list[Json]:
    result = messages[:1]
    for message in messages[1:]:
        result += [filler, message] if is_needed(result[-1], message) else [message]
    return result


def _merge_runs(messages: list[Json], joins: Callable[[Json, Json], bool]) -> list[Json]:
    runs = [messages[:1]]
    for message in messages[1:]:
        if joins(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [*map(_merged, runs)]


def _merged(run: list[Json]) -> Json:
    if len(run) == 1:
        return run[0]
    merged = run[0] | {"content": joined(message.get("content") for message in run)}
    if thinking := joined(message.get("reasoning_content") for message in run):
        merged["reasoning_content"] = thinking
    if calls := run[-1].get("tool_calls"):
        merged["tool_calls"] = calls
    return merged
