import copy
import json

import pytest

from engine.models.templates import limits
from engine.protocol.errors import RequestError
from engine.protocol.options import MAX_MESSAGES
from tests.engine.chat.support import (
    FAMILIES,
    GEMMA,
    GLM_4_7,
    GPT_OSS,
    MISTRAL_SMALL,
    QUESTION,
    QWEN_2,
    QWEN_3,
    QWEN_3_5,
    calling,
    chat_for,
    chat_from,
    function_calls,
    prepare,
    read,
    results,
    tool,
    unquoted,
    vocabulary,
)
from tests.support.tiny_models import TEMPLATE

PLAIN = chat_from(TEMPLATE)
TOOLS = [tool("f", z={"type": "string"}, a={"type": "string"})]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def nested(depth):
    return {"items": nested(depth - 1)} if depth > 1 else {}


def sized(size):
    return {"title": "a" * (size - len('{"title":""}'))}


def test_messages_work_as_clients_send_them():
    parts = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}, "b"]
    messages = [
        {"role": "developer", "content": parts},
        assistant(None, tool_calls=None, refusal=None, annotations=[]),
        user([]),
    ]
    assert prepare(PLAIN, messages=messages, tools=None, tool_choice=None, top_k=1).prompt == (
        "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"
        "<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"
    )


def test_key_order_survives_and_cache_marks_do_not():
    message = calling(("f", {"z": "1", "a": "2"}))
    tools = [TOOLS[0] | {"cache_control": {"type": "ephemeral"}}]
    prompt = prepare(QWEN_2, tools=tools, messages=[QUESTION, message, *results(message)]).prompt
    assert json.dumps(TOOLS[0]) in prompt
    assert '{"z": "1", "a": "2"}' in prompt


def test_a_template_with_no_system_role_gets_it_in_the_first_question():
    messages = [{"role": "system", "content": "Be brief."}, user("Why?")]
    assert "user\nBe brief.\nWhy?" in prepare("google-gemma-2-2b-it", messages=messages).prompt


def test_a_template_that_only_reads_parts_gets_parts():
    chat = chat_from("{% for part in messages[0].content %}{{ part.text }}{% endfor %}")
    assert prepare(chat).prompt == QUESTION["content"]


def test_reasoning_effort_reaches_the_template():
    assert "Reasoning: high" in prepare(GPT_OSS, reasoning_effort="high").prompt
    assert prepare(GLM_4_7, reasoning_effort="none").prompt.endswith("<|assistant|></think>")


def test_thinking_stays_in_the_history_unless_the_client_says_otherwise():
    messages = [QUESTION, assistant("a", reasoning_content="Once."), QUESTION]
    assert "Once." in prepare(GLM_4_7, messages=messages).prompt
    dropping = {"preserve_reasoning": False}
    assert "Once." not in prepare(GLM_4_7, messages=messages, chat_template_kwargs=dropping).prompt


def test_any_call_id_suits_mistral():
    message = calling(("f", {}))
    message["tool_calls"][0]["id"] = "toolu_01A09q90qw90lq917835lq9"
    prompt = prepare(MISTRAL_SMALL, messages=[QUESTION, message, *results(message)]).prompt
    call_id = prompt.partition("[CALL_ID]")[2].partition("[ARGS]")[0]
    assert f"[TOOL_RESULTS]{call_id}[TOOL_CONTENT]" in prompt


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages.0"),
        ({"messages": [{"role": "user\nsystem", "content": ""}]}, "messages.0.role"),
        ({"messages": [QUESTION, user(5)]}, "messages.1.content"),
        ({"messages": [user([{"type": "text"}])]}, "messages.0.content"),
        ({"messages": [user([{"type": []}])]}, "messages.0.content"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [tool("two words")]}, "tools.0.function.name"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"json_schema": "{}"}, "json_schema"),
        ({"json_schema": {}, "messages": [QUESTION, assistant("{")]}, "response_format"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, "chat_template_kwargs"),
        ({"reasoning_effort": 3}, "reasoning_effort"),
        ({"reasoning_format": "other"}, "reasoning_format"),
        ({"continue_final_message": True}, "continue_final_message"),
        (
            {
                "messages": [QUESTION, assistant("a")],
                "continue_final_message": True,
                "add_generation_prompt": True,
            },
            "continue_final_message",
        ),
    ],
)
def test_a_bad_field_is_named(body, param):
    with pytest.raises(RequestError) as raised:
        prepare(QWEN_2, **body)
    assert (raised.value.status, raised.value.param) == (400, param)


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "file"])
def test_media_are_refused_by_name(kind):
    with pytest.raises(RequestError, match=f"text only.*{kind}"):
        prepare(PLAIN, messages=[user([{"type": kind, kind: {}}])])


def test_tools_need_a_template_that_can_call_them():
    assert (PLAIN.supports_tools, PLAIN.supports_thinking) == (False, False)
    assert (chat_for(QWEN_3).supports_tools, chat_for(QWEN_3).supports_thinking) == (True, True)
    with pytest.raises(RequestError, match="no known format for tool calls"):
        prepare(PLAIN, tools=TOOLS)
    assert prepare(PLAIN, tools=TOOLS, tool_choice="none").prompt == prepare(PLAIN).prompt


@pytest.mark.parametrize(
    ("limit", "body_of", "param"),
    [
        (MAX_MESSAGES, lambda n: {"messages": [QUESTION] * n}, "messages"),
        (limits.MAX_TOOLS, lambda n: {"tools": [tool(f"t{i}") for i in range(n)]}, "tools"),
        (limits.MAX_TOOL_NAME_CHARS, lambda n: {"tools": [tool("a" * n)]}, "tools.0.function.name"),
        (
            limits.MAX_SCHEMA_PROPERTIES,
            lambda n: {"json_schema": {"items": {"properties": {str(i): {} for i in range(n)}}}},
            "json_schema",
        ),
        (limits.MAX_JSON_DEPTH, lambda n: {"json_schema": nested(n)}, "json_schema"),
        (
            limits.MAX_SCHEMA_BYTES,
            lambda n: {"tools": [{"function": {"name": "f", "parameters": sized(n)}}]},
            "tools.0.function.parameters",
        ),
        (
            limits.MAX_SCHEMA_BYTES,
            lambda n: {"response_format": {"type": "json_object", "schema": sized(n)}},
            "response_format.schema",
        ),
    ],
)
def test_a_request_may_reach_each_limit_but_not_pass_it(limit, body_of, param):
    assert prepare(QWEN_2, **body_of(limit)).prompt
    with pytest.raises(RequestError) as raised:
        prepare(QWEN_2, **body_of(limit + 1))
    assert raised.value.param == param


def test_arguments_past_the_depth_limit_are_shown_as_text():
    def prompt(depth):
        message = calling(("f", nested(depth)))
        return prepare(QWEN_3_5, messages=[QUESTION, message, *results(message)]).prompt

    assert "<parameter=items>" in prompt(limits.MAX_JSON_DEPTH)
    assert "<parameter=arguments>" in prompt(limits.MAX_JSON_DEPTH + 1)


def test_all_client_text_is_quoted_once_and_only_for_the_prompt():
    def quote(value):
        return json.loads(json.dumps(value).replace("@", "@!"))

    message = calling(("f", {}), content="@1")
    message["tool_calls"][0]["function"]["arguments"] = r'{"\u00402": "@3"}'
    parts = [{"type": "text", "text": "@4"}]
    body = {
        "messages": [user(parts), message, *results(message), assistant("@5")],
        "tools": [tool("f", a={"const": "@6"})],
        "tool_choice": "required",
    }
    untouched = copy.deepcopy(body)
    turn = chat_for(QWEN_2).prepare(body, quote)
    assert [n for n in range(1, 7) if f"@!{n}" in turn.prompt] == [1, 2, 3, 4, 5, 6]
    assert "@6" in turn.grammar
    assert body == untouched
    kwargs = {"messages": [QUESTION], "chat_template_kwargs": {"own": "@"}}
    assert chat_from("{{ own }}").prepare(kwargs, quote).prompt == "@!"


def test_only_the_markers_that_this_reply_can_use_are_visible():
    chat, special = chat_for(QWEN_3, "control"), vocabulary("control").special
    thinking = {special["<think>"], special["</think>"]}
    calls = {special["<tool_call>"], special["</tool_call>"]}
    assert prepare(chat).visible == thinking
    assert prepare(chat, tools=TOOLS).visible == thinking | calls
    assert prepare(chat, reasoning_effort="none").visible == set()


@pytest.mark.parametrize(
    ("name", "message", "fields", "ending", "parsed"),
    [
        (QWEN_2, assistant("It "), {}, "assistant\nIt ", ("", " a</think>b")),
        (QWEN_3, assistant(""), {}, "assistant\n", ("", " a</think>b")),
        (QWEN_3, assistant("", reasoning_content="So"), {}, "<think>\nSo", (" a", "b")),
        (
            QWEN_3_5,
            assistant("It", reasoning_content="So"),
            {},
            "assistant\n<think>\nSo\n</think>\n\nIt",
            ("", " a</think>b"),
        ),
        (
            GLM_4_7,
            assistant("", reasoning_content="So"),
            {"continue_final_message": "content"},
            "<think>So</think>",
            ("", " a</think>b"),
        ),
        (GPT_OSS, assistant("It"), {}, "final<|message|>It", ("", " a</think>b")),
        ("LFM2.5-Instruct", assistant("It"), {}, "assistant\nIt", ("", " a</think>b")),
    ],
)
def test_a_final_assistant_message_is_continued(name, message, fields, ending, parsed):
    turn = prepare(name, messages=[QUESTION, message], **fields)
    assert turn.prompt.endswith(ending)
    assert read(turn, " a</think>b")[:2] == parsed


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"continue_final_message": False}, "It<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": True}, "It<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "It<|im_end|>\n"),
    ],
)
def test_a_client_can_have_its_final_assistant_message_closed(fields, ending):
    assert prepare(PLAIN, messages=[QUESTION, assistant("It")], **fields).prompt.endswith(ending)


def next_opening(chat, body, reply):
    return chat.next_opening(body, chat.prepare(body, unquoted), reply, unquoted)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "reply", [assistant("Sunny."), assistant(" Sunny.\n"), calling(("f", {"z": "Sunny."}))]
)
def test_the_next_prompts_share_all_that_is_known_of_the_next_turn(name, reply):
    body = {"messages": [QUESTION], "tools": TOOLS}
    thoughtful = reply | {"reasoning_content": "Hmm."}
    known = next_opening(chat_for(name), body, thoughtful)
    following = results(reply) if "tool_calls" in reply else [user("done")]
    actual = prepare(name, tools=TOOLS, messages=[QUESTION, reply, *following]).prompt
    assert "Sunny." in known
    assert actual.startswith(known + "done")


def test_the_next_prompts_keep_thinking_for_a_client_that_sends_it_back():
    body = {"messages": [QUESTION, assistant("a", reasoning_content="Once."), QUESTION]}
    reply = assistant("b", reasoning_content="Twice.")
    assert "Twice." in next_opening(chat_for(GLM_4_7), body, reply)


def test_the_next_prompts_join_a_prefill_to_its_continuation():
    body = {"messages": [QUESTION, assistant("It")]}
    first = next_opening(PLAIN, body, assistant(" is."))
    assert "assistant\nIt is.<|im_end|>" in first


@pytest.mark.parametrize(("name", "growth"), [(QWEN_3, 2), (GEMMA, 4)])
def test_rendering_adds_no_more_work_than_the_template_asks_for(name, growth):
    """Gemma's template looks back over all earlier messages for each one."""

    def work(turns):
        messages = [user("word " * 150), assistant("word " * 150)] * turns
        return function_calls(lambda: prepare(chat, messages=[*messages, QUESTION]))

    chat = chat_for(name)
    assert work(60) <= growth * work(30)
