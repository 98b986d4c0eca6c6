"""Repairs to earlier tool calls and their results."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from engine.protocol.call_ids import short_call_id
from engine.protocol.errors import Json
from gateway.request.fitting.content import joined

MOST_VALUES = 200_000


class Step(NamedTuple):
    """An assistant's message, and all that follows until the next. The first may lack one."""

    reply: list[Json]
    calls: list[Json]
    after: list[Json]

    def answered(self) -> list[int | None]:
        """For each message of `after`, the position of the call whose result it is."""
        waiting: dict[str | None, list[int]] = {}
        for position in reversed(range(len(self.calls))):
            waiting.setdefault(self.calls[position].get("id"), []).append(position)
        found = (m["role"] == "tool" and waiting.get(m.get("tool_call_id")) for m in self.after)
        return [positions.pop() if positions else None for positions in found]


def complete_arguments(messages: list[Json]) -> list[Json]:
    def completed(call: Json) -> Json:
        sent = call["function"].get("arguments")
        if _is_too_dense(sent) or isinstance(_parsed(sent), dict):
            return call
        whole = {"arguments": sent} if sent and sent.strip() else {}
        return call | {"function": call["function"] | {"arguments": orjson.dumps(whole).decode()}}

    return _with_each_call(messages, completed)


def shorten_ids(messages: list[Json]) -> list[Json]:
    def short(sent: str | None) -> str:
        return short_call_id(sent or "")

    return [
        m | {"tool_call_id": short(m.get("tool_call_id"))} if m["role"] == "tool" else m
        for m in _with_each_call(messages, lambda call: call | {"id": short(call.get("id"))})
    ]


def name_results(messages: list[Json]) -> list[Json]:
    def named(step: Step) -> Iterator[Json]:
        yield from step.reply
        for message, position in zip(step.after, step.answered(), strict=True):
            if position is None or message.get("name"):
                yield message
            else:
                yield message | {"name": step.calls[position]["function"]["name"]}

    return [message for step in _steps(messages) for message in named(step)]


def gather_results(messages: list[Json]) -> list[Json]:
    """Results come right after their calls, and one that answers no call becomes user text."""
    if not _has_results(messages):
        return messages
    result = []
    for step in _steps(messages):
        pairs = list(zip(step.after, step.answered(), strict=True))
        result += step.reply
        result += (message for message, position in pairs if position is not None)
        result += (_as_user(message) for message, position in pairs if position is None)
    return result


def order_results(messages: list[Json]) -> list[Json]:
    """For templates in which only its position says what call a result answers."""
    if not _has_results(messages):
        return messages
    result = []
    for step in _steps(messages):
        if len(step.calls) < 2:
            result += step.reply + step.after
            continue
        positions = step.answered()
        places = [n for n, position in enumerate(positions) if position is not None]
        sources = dict(zip(places, sorted(places, key=lambda n: positions[n] or 0), strict=True))
        result += step.reply + [step.after[sources.get(n, n)] for n in range(len(positions))]
    return result


def split_calls(messages: list[Json]) -> list[Json]:
    """One message for each call, with its result right after it."""
    result = []
    for step in _steps(messages):
        if len(step.calls) < 2:
            result += step.reply + step.after
            continue
        pairs = list(zip(step.answered(), step.after, strict=True))
        results = dict(pairs)
        for position, call in enumerate(step.calls):
            caller = {"role": "assistant", "content": ""} if position else step.reply[0]
            result.append(caller | {"tool_calls": [call]})
            if position in results:
                result.append(results[position])
        result += (message for position, message in pairs if position is None)
    return result


def split_text_from_calls(messages: list[Json]) -> list[Json]:
    result = []
    for message in messages:
        if message.get("tool_calls") and _says_something(message):
            caller = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
            result += [_without_calls(message), caller]
        else:
            result.append(message)
    return result


def text_into_thinking(messages: list[Json]) -> list[Json]:
    """gpt-oss has one place for what comes before a call."""
    return [
        m | {"content": "", "reasoning_content": joined([m["reasoning_content"], m["content"]])}
        if m.get("tool_calls") and m.get("reasoning_content") and _says_something(m)
        else m
        for m in messages
    ]


def calls_as_text(messages: list[Json]) -> list[Json]:
    def spelled(call: Json) -> str:
        name, sent = call["function"]["name"], call["function"].get("arguments") or "{}"
        arguments = sent if isinstance(sent, str) else orjson.dumps(sent).decode()
        envelope = f'{{"name": {orjson.dumps(name).decode()}, "arguments": {arguments}}}'
        return f"<tool_call>\n{envelope}\n</tool_call>"

    return [
        _without_calls(m) | {"content": joined([m.get("content"), *map(spelled, m["tool_calls"])])}
        if m.get("tool_calls")
        else m
        for m in messages
    ]


def results_as_text(messages: list[Json]) -> list[Json]:
    return [*map(_as_user, messages)]


def _as_user(message: Json) -> Json:
    if message["role"] != "tool":
        return message
    content = joined(["<tool_response>", message.get("content"), "</tool_response>"])
    return {"role": "user", "content": content}


def _has_results(messages: list[Json]) -> bool:
    return any(message["role"] == "tool" for message in messages)


def _steps(messages: list[Json]) -> list[Step]:
    steps = [Step([], [], [])]
    for message in messages:
        if message["role"] == "assistant":
            steps.append(Step([message], message.get("tool_calls") or [], []))
        else:
            steps[-1].after.append(message)
    return steps


def _with_each_call(messages: list[Json], change: Callable[[Json], Json]) -> list[Json]:
    return [
        m | {"tool_calls": [*map(change, m["tool_calls"])]} if m.get("tool_calls") else m
        for m in messages
    ]


def _without_calls(message: Json) -> Json:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _says_something(message: Json) -> bool:
    text = joined([message.get("content")])
    return not isinstance(text, str) or bool(text.strip())


def _is_too_dense(arguments: Any) -> bool:
    """Escaped, its values were not counted with the body's, and parsing them could fill memory."""
    is_long = isinstance(arguments, str) and len(arguments) > MOST_VALUES
    return is_long and sum(map(arguments.count, ",[{")) > MOST_VALUES


def _parsed(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(arguments)
    return arguments
