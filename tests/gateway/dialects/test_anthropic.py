import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from engine.protocol.errors import ContextOverflowError, RequestError
from gateway.dialects.anthropic import Messages
from tests.gateway.dialects.support import (
    BUSY_CHUNKS,
    BUSY_WHOLE,
    TIMINGS,
    called,
    chunks,
    parsed,
    refusal,
    streamed,
    whole,
)

HELLO = {"model": "claude", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in "ab"]
USAGE = {
    "input_tokens": 36,
    "cache_creation_input_tokens": 0,
    "cache_read_input_tokens": 64,
    "output_tokens": 7,
}


def call_body(**fields):
    return Messages(HELLO | fields).call().body


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return [{"role": "user", "content": list(blocks)}]


def test_system_blocks_stay_apart_and_system_messages_stay_in_place():
    system = [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")]
    messages = [*HELLO["messages"], {"role": "system", "content": [text("It is late.")]}]
    sent = [block | {"cache_control": {"type": "ephemeral"}} for block in system]
    assert call_body(system=sent, messages=messages)["messages"] == [
        {"role": "system", "content": system},
        {"role": "user", "content": "Hi"},
        {"role": "system", "content": "It is late."},
    ]


def test_consecutive_messages_of_one_role_are_one_turn():
    (turn,) = call_body(messages=HELLO["messages"] + user(text("there")))["messages"]
    assert turn == {"role": "user", "content": [text("Hi"), text("there")]}


def test_images_become_urls_in_messages_and_in_tool_results():
    inline = {"type": "base64", "media_type": "image/png", "data": "AA=="}
    linked = {"type": "url", "url": "https://example.com/a.png"}
    result = {
        "type": "tool_result",
        "tool_use_id": "t",
        "content": [{"type": "image", "source": inline}],
    }
    tool, asker = call_body(messages=user({"type": "image", "source": linked}, result))["messages"]
    assert tool["content"] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    ]
    assert asker["content"] == [{"type": "image_url", "image_url": {"url": linked["url"]}}]


def test_documents_and_search_results_become_text_and_opaque_blocks_vanish():
    messages = user(
        {"type": "document", "title": "Notes", "source": {"type": "text", "data": "One."}},
        {"type": "redacted_thinking", "data": "secret"},
        {"type": "search_result", "title": "Wiki", "source": "w", "content": [text("Two.")]},
        {"type": "tool_reference", "tool_name": "grep"},
    )
    (turn,) = call_body(messages=messages)["messages"]
    assert turn["content"] == [text("Notes\nOne."), text("Wiki\nw\nTwo."), text("grep")]


@pytest.mark.parametrize(
    ("tools", "choice", "expected", "parallel"),
    [
        (TOOLS, {"type": "none"}, "none", None),
        (TOOLS, {"type": "any", "disable_parallel_tool_use": True}, "required", False),
        (
            TOOLS,
            {"type": "tool", "name": "b"},
            {"type": "function", "function": {"name": "b"}},
            False,
        ),
    ],
)
def test_tool_choice_keeps_its_meaning(tools, choice, expected, parallel):
    body = call_body(tools=tools, tool_choice=choice)
    assert (body["tool_choice"], body.get("parallel_tool_calls")) == (expected, parallel)
    assert len(body["tools"]) == len(tools)


def test_tools_that_anthropic_would_run_are_left_out():
    assert "tools" not in call_body(tools=[{"type": "web_search_20250305", "name": "web_search"}])


@pytest.mark.parametrize(("kind", "thinks"), [("disabled", False), ("adaptive", True)])
def test_thinking_is_switched_only_when_the_client_says(kind, thinks):
    assert call_body(thinking={"type": kind})["chat_template_kwargs"] == {"enable_thinking": thinks}
    assert "chat_template_kwargs" not in call_body()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        ({"messages": user({"type": "video"})}, "messages.0.content.0"),
        (
            {"messages": user({"type": "tool_result"})},
            "messages.0.content.0.tool_result.tool_use_id",
        ),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop_sequences": [1]}, "stop_sequences.0"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
    ],
)
def test_a_bad_field_is_named(fields, param):
    assert refusal(Messages, HELLO | fields).param == param


def test_a_whole_reply_has_thinking_text_calls_and_cache_usage():
    message = Message.model_validate(Messages(HELLO).reply(BUSY_WHOLE))
    thinking, remark, *uses = message.content
    assert (thinking.thinking, remark.text) == ("Two cities.", "Let me look.")
    assert [(use.id, use.input["city"]) for use in uses] == [
        ("call_0", "Oslo"),
        ("call_1", "Kyōto"),
    ]
    assert (message.model, message.stop_reason) == ("claude", "tool_use")
    assert message.usage.model_dump(exclude_none=True) == USAGE


def test_a_stream_closes_each_block_before_it_opens_the_next():
    events = streamed(Messages(HELLO), BUSY_CHUNKS)
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    steps = [(e["type"].removeprefix("content_block_"), e.get("index")) for e in events[1:-2]]
    assert steps == [
        step
        for index, deltas in enumerate([3, 2, 2, 1])
        for step in [("start", index), *[("delta", index)] * deltas, ("stop", index)]
    ]
    assert events[4]["delta"]["type"] == "signature_delta"
    assert (events[-2]["delta"]["stop_reason"], events[-2]["usage"]) == ("tool_use", USAGE)


def test_the_first_event_counts_the_prompt_from_the_first_timings():
    dialect = Messages(HELLO | {"stream": True})
    assert dialect.call().body["timings_per_token"]
    role, word, *rest = chunks({"content": "Hi"})
    start = streamed(dialect, [role, word | {"timings": TIMINGS}, *rest])[0]
    assert start["message"]["usage"] == USAGE


def test_a_stream_begins_once_however_long_it_waits():
    dialect = Messages(HELLO)
    waiting = parsed(dialect.start() + dialect.heartbeat() + dialect.heartbeat() + dialect.end())
    kinds = [event["type"] for event in waiting]
    assert kinds == ["message_start", "ping", "ping", "message_delta", "message_stop"]


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        (whole({"content": "a"}), ("end_turn", None)),
        (whole({"content": "a"}, stopping_word="END"), ("stop_sequence", "END")),
        (whole(called(0, '{"ci', "weather"), finish="length"), ("max_tokens", None)),
    ],
)
def test_the_stop_reason_says_what_ended_the_reply(reply, ending):
    message = Message.model_validate(Messages(HELLO).reply(reply))
    assert (message.stop_reason, message.stop_sequence) == ending


def test_overflow_has_the_words_that_make_claude_code_compact():
    (event,) = parsed(Messages(HELLO).error_event(ContextOverflowError(5000, 4096)))
    assert event["error"] == {
        "type": "invalid_request_error",
        "message": "prompt is too long: 5000 tokens > 4096 maximum",
    }


@pytest.mark.parametrize(
    ("status", "kind"), [(429, "rate_limit_error"), (502, "api_error"), (503, "overloaded_error")]
)
def test_an_error_has_the_type_that_goes_with_its_status(status, kind):
    body = Messages.error_body(RequestError("No.", status=status))
    assert ErrorResponse.model_validate(body).error.type == kind
