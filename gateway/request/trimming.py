"""Drops old turns from a conversation that has outgrown the context.

The places where a cut may fall depend only on the conversation's beginning, and lie about half a
context apart. So one turn after another is cut at the same place, on any replica, and stays cached.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from engine.protocol.errors import Json
from engine.protocol.messages import leading_system, opening
from gateway.request.budget import aside
from gateway.request.calls import Call
from gateway.request.conversation import Outline

Count = Callable[[Json], Awaitable[int]]
MOST_TOKENS_PER_BYTE = 1.5
TEMPLATE_TOKENS = 1024


async def trim(call: Call, context: int, count: Count) -> Call:
    """The system prompt, the tools and the newest turn always stay, even if they do not fit."""
    body, messages = call.body, call.body["messages"]
    limit = context - (min(call.reply_limit, context // 4) if call.reply_limit else context // 8)
    sizes = (await aside(Outline.of, body, "")).sizes
    if sizes[-1] * MOST_TOKENS_PER_BYTE + TEMPLATE_TOKENS < limit or await count(body) <= limit:
        return call
    system = leading_system(messages)
    starts = [n for n in _turn_starts(messages) if n > system]
    if not starts:
        return call

    def keeping(start: int) -> Json:
        return body | {"messages": [*messages[:system], *messages[start:]]}

    # The first turns stand in for the rest, since they never change as the conversation grows.
    sample = next((n for n in starts if sizes[n] - sizes[system] >= context // 2), starts[-1])
    empty_turn = {"role": "user", "content": "."}
    fixed = await count(opening(body, "."))
    sampled = await count(body | {"messages": [*messages[:sample], empty_turn]}) - fixed
    bytes_per_token = (sizes[sample] - sizes[system]) / max(1, sampled)
    step = max(1, (context * 7 // 8 - fixed) // 2) * bytes_per_token

    first_in_step = {(sizes[n] - sizes[system]) // step: n for n in reversed(starts)}
    cuts = sorted({n for index, n in first_in_step.items() if index} | {starts[-1]})
    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await count(keeping(cuts[middle])) <= limit:
            high = middle
        else:
            low = middle + 1
    return replace(call, body=keeping(cuts[low]), dropped_messages=cuts[low] - system)


def _turn_starts(messages: list[Json]) -> list[int]:
    """The users' messages, except those that stand between a tool call and its result."""
    starts, awaits_result = [], False
    for number in reversed(range(len(messages))):
        if (role := messages[number].get("role")) in ("assistant", "tool"):
            awaits_result = role == "tool"
        elif role == "user" and not awaits_result:
            starts.append(number)
    return starts[::-1]
