import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from engine.protocol.errors import ContextOverflowError, RequestError
from gateway.dialects.responses import Responses
from gateway.dialects.responses.items import as_input
from tests.gateway.dialects.support import (
    BUSY_CHUNKS,
    BUSY_WHOLE,
    TIMINGS,
    WEATHER,
    called,
    chunks,
    on_the_wire,
    parsed,
    refusal,
    streamed,
    whole,
)

HELLO = {"model": "gpt", "input": "Hi"}
EVENTS = TypeAdapter(list[ResponseStreamEvent])
FUNCTION = {"type": "function", "name": "weather", "parameters": WEATHER}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
CODEX_TOOLS = [
    FUNCTION,
    {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": GRAMMAR},
    {"type": "namespace", "name": "sky", "description": "More.", "tools": [FUNCTION]},
    {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
    {"type": "web_search"},
]


def call_body(**fields):
    return Responses(HELLO | fields).call().body


def tool_names(body):
    return [tool["function"]["name"] for tool in body["tools"]]


def test_developer_messages_stay_in_place_as_system_messages():
    items = [{"role": "user", "content": "Hi"}, {"role": "developer", "content": "Be brief."}]
    assert [m["role"] for m in call_body(input=items)["messages"]] == ["user", "system"]


def test_images_and_refusals_become_parts():
    parts = [{"type": "input_image", "image_url": "data:,"}, {"type": "refusal", "refusal": "No."}]
    (message,) = call_body(input=[{"role": "user", "content": parts}])["messages"]
    assert message["content"] == [
        {"type": "image_url", "image_url": {"url": "data:,"}},
        {"type": "text", "text": "No."},
    ]


def test_items_that_only_openai_can_read_leave_no_message():
    items = [
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "secret"},
        {"type": "web_search_call", "status": "completed"},
        {"role": "user", "content": "Hi"},
    ]
    assert call_body(input=items)["messages"] == [{"role": "user", "content": "Hi"}]


def test_every_tool_that_the_client_runs_is_shown_as_a_function():
    body = call_body(tools=CODEX_TOOLS)
    assert tool_names(body) == ["weather", "apply_patch", "sky__weather", "tool_search"]
    assert body["tools"][1]["function"]["description"].endswith("start: PATCH")


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("apply_patch", '{"input": "a\\nb"}', {"type": "custom_tool_call", "input": "a\nb"}),
        ("sky__weather", '{"city": "Oslo"}', {"name": "weather", "namespace": "sky"}),
        (
            "tool_search",
            '{"query": "a"}',
            {"type": "tool_search_call", "arguments": {"query": "a"}},
        ),
    ],
)
def test_a_call_goes_out_as_its_own_kind_and_comes_back_unchanged(name, arguments, expected):
    reply = chunks(called(0, arguments[:5], name), called(0, arguments[5:]))
    events = streamed(Responses(HELLO | {"tools": CODEX_TOOLS}), reply)
    EVENTS.validate_python(events)
    item = events[-2]["item"]
    assert expected.items() <= item.items()
    (message,) = call_body(input=[item])["messages"]
    assert message["tool_calls"][0]["function"] == {"name": name, "arguments": arguments}


def test_tools_found_by_a_search_can_be_called():
    found = {"type": "tool_search_output", "call_id": "s", "tools": [CODEX_TOOLS[2]]}
    body = call_body(input=[found], tools=[FUNCTION])
    assert tool_names(body) == ["weather", "sky__weather"]
    assert body["messages"] == [
        {"role": "tool", "content": '{"tools": ["sky__weather"]}', "tool_call_id": "s"}
    ]


def test_allowed_tools_narrow_the_choice():
    choice = {"type": "allowed_tools", "mode": "required", "tools": [CODEX_TOOLS[1]]}
    body = call_body(tools=CODEX_TOOLS, tool_choice=choice)
    assert (tool_names(body), body["tool_choice"]) == (["apply_patch"], "required")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"store": "perhaps"}, "store"),
        ({"conversation": {"id": "c"}}, "conversation"),
        ({"background": True}, "background"),
        ({"input": None}, "input"),
        ({"input": [{"type": "function_call_output"}]}, "input.0.function_call_output.call_id"),
        ({"tools": [{"type": "function"}]}, "tools.0"),
        ({"max_output_tokens": "many"}, "max_output_tokens"),
    ],
)
def test_a_bad_field_is_named(fields, param):
    assert refusal(Responses, HELLO | fields).param == param


def test_fields_that_ask_for_no_memory_are_accepted():
    assert call_body(previous_response_id=None, background=False, store=True) == call_body()


def test_a_client_cannot_supply_the_earlier_items():
    assert call_body(earlier=[{"role": "user", "content": "Before"}]) == call_body()


def test_earlier_items_count_towards_the_limit():
    with pytest.raises(RequestError, match="1 to 10000 items"):
        Responses(HELLO, [{"role": "user", "content": "Before"}] * 10_000)


def test_a_stored_output_gives_the_prompt_of_one_that_is_sent_back():
    deep = '{"query": ' + "[" * 245 + "]" * 245 + "}"
    calls = [("apply_patch", '{"input": "a"}'), ("sky__weather", "{"), ("tool_search", deep)]
    more = chunks(*(called(2 + n, text, name) for n, (name, text) in enumerate(calls)))
    events = streamed(Responses(HELLO | {"tools": CODEX_TOOLS}), BUSY_CHUNKS[:-2] + more)
    output = events[-1]["response"]["output"]
    assert len(output) == 7
    assert call_body(input=on_the_wire(as_input(output))) == call_body(input=output)


def test_a_whole_reply_has_reasoning_text_calls_and_cached_tokens():
    response = Response.model_validate(Responses(HELLO).reply(BUSY_WHOLE))
    reasoning, _, *made = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Two cities.", "Let me look.")
    assert [call.arguments for call in made] == ['{"city": "Oslo"}', '{"city": "Kyōto"}']
    assert len({item.id for item in response.output}) == 4
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (100, 7, 107)
    assert usage.input_tokens_details.cached_tokens == 64


def test_a_stream_builds_the_same_response_as_a_whole_reply():
    events = streamed(Responses(HELLO), BUSY_CHUNKS)
    EVENTS.validate_python(events)
    assert [event["sequence_number"] for event in events] == [*range(len(events))]
    response = events[-1]["response"]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == response["output"]
    expected = Responses(HELLO).reply(BUSY_WHOLE)
    assert [item | {"id": ""} for item in done] == [
        item | {"id": ""} for item in expected["output"]
    ]
    assert response["usage"] == expected["usage"]
    deltas = [e["delta"] for e in events if e.get("item_id") == done[2]["id"] and "delta" in e]
    assert "".join(deltas) == done[2]["arguments"]


def test_a_reply_cut_short_says_so_and_still_ends_the_stream_properly():
    last = streamed(Responses(HELLO), chunks({"content": "a"}, finish="length"))[-1]
    response = last["response"]
    assert last["type"] == "response.completed"
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_log_probabilities_come_with_their_text():
    score = {"token": "a", "bytes": [97], "logprob": -0.5, "top_logprobs": []}
    dialect = Responses(HELLO | {"include": ["message.output_text.logprobs"]})
    assert dialect.call().body["logprobs"] is True
    events = streamed(dialect, [whole({"content": "a"}, logprobs={"content": [score]})] * 2)
    assert [event["logprobs"] for event in events if "delta" in event] == [[score], [score]]
    assert events[-1]["response"]["output"][0]["content"][0]["logprobs"] == [score, score]


def test_progress_and_timings_ride_on_the_nearest_event():
    role, word, *rest = chunks({"content": "a"})
    reply = [role | {"prompt_progress": {"total": 100}}, word | {"timings": TIMINGS}, *rest]
    events = streamed(Responses(HELLO), reply)
    assert [e["type"] for e in events if "prompt_progress" in e] == ["response.in_progress"]
    timed = [event["type"] for event in events if "timings" in event]
    assert timed == ["response.output_text.delta", "response.completed"]


def test_a_heartbeat_is_a_real_event():
    (event,) = EVENTS.validate_python(parsed(Responses(HELLO).heartbeat()))
    assert event.type == "response.in_progress"


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (ContextOverflowError(5000, 4096), "context_length_exceeded"),
        (RequestError("Slow down.", status=429), "rate_limit_exceeded"),
        (RequestError("Gone.", status=502), "server_error"),
    ],
)
def test_an_error_in_a_stream_fails_the_response_with_a_code(error, code):
    raised, failed = parsed(Responses(HELLO).error_event(error))
    assert raised["error"]["message"] == error.message
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", code)
