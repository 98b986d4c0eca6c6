"""A backend's replies, and a client's view of what a dialect makes of them."""

import orjson
import pytest

from engine.protocol.errors import RequestError

WEATHER = {
    "type": "object",
    "properties": {"unit": {"type": "string"}, "city": {"type": "string"}},
    "required": ["city"],
}
USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 7,
    "prompt_tokens_details": {"cached_tokens": 64},
}
TIMINGS = {"cache_n": 64, "prompt_n": 36, "predicted_n": 7, "prompt_ms": 1.5, "predicted_ms": 20.0}


def called(index, arguments, name=None):
    head = {"id": f"call_{index}", "type": "function"} if name else {}
    function = {"name": name, "arguments": arguments} if name else {"arguments": arguments}
    return {"tool_calls": [{"index": index, **head, "function": function}]}


def chunks(*deltas, finish="stop", **last_choice):
    opening = {"role": "assistant", "content": None}
    return [
        *({"model": "tiny", "choices": [{"delta": delta}]} for delta in (opening, *deltas)),
        {"choices": [{"delta": {}, "finish_reason": finish, **last_choice}]},
        {"choices": [], "usage": USAGE, "timings": TIMINGS},
    ]


def whole(message, finish="stop", **choice):
    choices = [{"message": message, "finish_reason": finish, **choice}]
    return {"model": "tiny", "choices": choices, "usage": USAGE, "timings": TIMINGS}


BUSY_CHUNKS = chunks(
    {"reasoning_content": "Two "},
    {"reasoning_content": "cities."},
    {"content": "Let me "},
    {"content": "look."},
    called(0, "", "weather"),
    called(0, '{"city": '),
    called(0, '"Oslo"}'),
    called(1, '{"city": "Kyōto"}', "weather"),
    finish="tool_calls",
)
BUSY_WHOLE = whole(
    {
        "reasoning_content": "Two cities.",
        "content": "Let me look.",
        "tool_calls": [
            {"id": f"call_{i}", "function": {"name": "weather", "arguments": f'{{"city": "{c}"}}'}}
            for i, c in enumerate(["Oslo", "Kyōto"])
        ],
    },
    finish="tool_calls",
)


def on_the_wire(value):
    return orjson.loads(orjson.dumps(value))


def parsed(written):
    """The JSON of each event or line. An event's name must be its type."""
    if not written.startswith(b"event: "):
        return [orjson.loads(line) for line in written.splitlines()]
    frames = [frame.split(b"\n") for frame in written.removesuffix(b"\n\n").split(b"\n\n")]
    events = [orjson.loads(data.removeprefix(b"data: ")) for _, data in frames]
    assert [f"event: {event['type']}".encode() for event in events] == [name for name, _ in frames]
    return events


def streamed(dialect, backend_chunks):
    return parsed(dialect.start() + b"".join(map(dialect.events, backend_chunks)) + dialect.end())


def refusal(dialect, body):
    with pytest.raises(RequestError) as caught:
        dialect(body).call()
    assert caught.value.status == 400
    assert caught.value.message.startswith(f"{caught.value.param}: ")
    return caught.value
