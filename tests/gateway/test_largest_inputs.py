"""Work grows no faster than its input. Steps are the lines of Python that are run."""

import asyncio
import sys

import pytest

from engine.protocol.errors import RequestError
from gateway.dialects import native
from gateway.dialects.anthropic import Messages
from gateway.dialects.ollama import Chat
from gateway.dialects.responses import Responses
from gateway.observe.history import MOST_PARTS, History
from gateway.request import calls, trimming
from gateway.request.calls import Call
from gateway.request.conversation import Outline
from gateway.request.fitting import history
from gateway.request.usage import Usage
from tests.support.servers import user

CALL = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
HISTORIES = [
    lambda n: [user("hello")] * n,
    lambda n: [user("a"), {"role": "system", "content": "b"}] * n,
    lambda n: [{"role": "assistant", "content": "b"}] * n,
    lambda n: [
        {"role": "assistant", "tool_calls": [CALL | {"id": str(i)} for i in range(n)]},
        *[{"role": "tool", "content": "b", "tool_name": "other"}] * n,
    ],
]


def steps(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def trimmed(messages):
    async def count(body):
        return 10 * len(body["messages"])

    return asyncio.run(trimming.trim(Call(calls.CHAT, {"messages": messages}), 500, count))


@pytest.mark.parametrize("messages_of", HISTORIES)
@pytest.mark.parametrize(
    "work",
    [
        trimmed,
        lambda messages: [history.repair(messages, [name]) for name, _ in history.REPAIRS],
        lambda messages: Outline.of({"messages": messages}, "").requests,
        lambda messages: Chat({"messages": messages}).call(),
    ],
)
def test_four_times_the_history_is_about_four_times_the_work(work, messages_of):
    short, long = messages_of(100), messages_of(400)
    assert steps(lambda: work(long)) < 5 * steps(lambda: work(short))


def test_only_the_start_of_a_long_new_history_is_looked_into_for_the_cause_of_a_miss():
    def outline(count, clock):
        messages = [{"role": "system", "content": clock}, *(user(f"m{n}") for n in range(count))]
        return Outline.of({"messages": messages}, "")

    seen = History()
    short, long = outline(MOST_PARTS, "short"), outline(8 * MOST_PARTS, "at 10:00")
    costs = [steps(lambda one=one: seen.add_chat(one, "m", Usage())) for one in (short, long)]
    assert costs[1] < 2 * costs[0]
    assert seen.add_chat(long, "m", Usage()).known_parts == len(long.parts)
    change = seen.add_chat(outline(8 * MOST_PARTS, "at 10:01"), "m", Usage()).change
    assert change == ("digits_changed", len(long.parts) - 1)


@pytest.mark.parametrize(
    ("dialect", "body_of"),
    [
        (Messages, lambda many: {"messages": [user(many)]}),
        (Messages, lambda many: {"messages": [user("a")], "tools": many}),
        (Responses, lambda many: {"input": [user(many)]}),
        (Responses, lambda many: {"input": "a", "tools": many}),
        (Chat, lambda many: {"messages": [{"role": "assistant", "tool_calls": many}]}),
        (native.Completion, lambda many: {"response_fields": ["/" * len(many)]}),
    ],
)
def test_a_long_list_is_refused_at_its_first_fault(dialect, body_of):
    def refuse():
        with pytest.raises(RequestError):
            dialect(body_of([{}] * 20_000)).call()

    assert steps(refuse) < 1000
