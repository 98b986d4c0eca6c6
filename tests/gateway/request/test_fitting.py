"""Histories that are fitted to real templates, and rendered by the engine."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.protocol.errors import RequestError
from gateway.request import rewrites
from gateway.request.calls import CHAT, Call
from gateway.request.fitting.history import REPAIRS
from gateway.request.fitting.prefill import ThinkingTags
from gateway.request.template_rules import TemplateRules, try_template
from tests.engine.chat import support
from tests.engine.chat.support import calling, chat_for, chat_from
from tests.support import histories
from tests.support.histories import TOOLS, on_engine
from tests.support.servers import system, user

EVERY_REPAIR = frozenset(name for name, _ in REPAIRS) | {"empty_prefill", "two_prefills"}
EVERY_RULE = TemplateRules(
    EVERY_REPAIR, EVERY_REPAIR, frozenset({"high"}), ThinkingTags("<think>", "</think>", True)
)
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TWO_CALLS = calling(("lookup", {"q": "x"}), ("clock", {}))


def reply(content):
    return {"role": "assistant", "content": content}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"callid{number:03}", "content": content}


async def fitted(template, *messages, **fields):
    """The prompt, and the names of the changes."""
    post = on_engine(chat_from(template) if "{" in template else chat_for(template))
    call = Call(CHAT, {"messages": list(messages), **fields})
    call = rewrites.fit_to_template(call, await try_template(post, {}))
    return (await post("", call.body))["prompt"], call.rewrites


@pytest.mark.parametrize("name", histories.chat_templates())
async def test_random_histories(name):
    await histories.check(name, on_engine(chat_for(name)), conversations=20)


async def test_what_a_template_takes_is_left_alone():
    messages = [system("a"), system("b"), reply("Hi"), user("c"), user("d"), TWO_CALLS]
    messages += [result(0, "e"), result(1, "f"), user("g"), system("h"), reply(""), user("i")]
    _, changes = await fitted(support.QWEN_2, *messages, tools=TOOLS, reasoning_effort="max")
    assert changes == ()


async def test_mistral_gets_roles_that_alternate():
    messages = [system("a"), system("b"), reply("Hi"), user("c"), user("d"), reply(""), user("e")]
    messages += [calling(("clock", {})), result(0, "noon"), system("Hurry")]
    prompt, changes = await fitted(support.MINISTRAL, *messages)
    assert prompt.replace(support.EOS, "|") == (
        "<s>[SYSTEM_PROMPT]a\nb[/SYSTEM_PROMPT][INST] [/INST]Hi|[INST]c\nd[/INST] |[INST]e[/INST]"
        "[TOOL_CALLS]clock[ARGS]{}|[TOOL_RESULTS]noon[/TOOL_RESULTS]OK.|[INST]Hurry[/INST]"
    )
    assert set(changes) == {
        *["second_system", "late_system", "greeting"],
        *["two_users", "empty_message", "user_after_result"],
    }


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (support.GPT_OSS, ["lookup to=assistant", "R1", "functions.clock to=assistant", "NOON"]),
        (support.LLAMA, ['"name": "lookup"', "R1", '"name": "clock"', "NOON"]),
        (support.QWEN_2, ['"name": "lookup"', '"name": "clock"', "R1", "NOON"]),
        ("microsoft-Phi-3.5-mini-instruct", ['"lookup"', '"clock"', "<|user|>", "R1", "NOON"]),
    ],
)
async def test_each_result_goes_with_its_own_call(template, expected):
    messages = [user("Ask"), TWO_CALLS, result(1, "NOON"), result(0, "R1")]
    prompt, _ = await fitted(template, *messages, tools=TOOLS)
    rest = prompt.partition("Ask")[2]
    for text in expected:
        _, found, rest = rest.partition(text)
        assert found, text


@pytest.mark.parametrize("name", ["m.name", "m.name or raise_exception('No name')"])
async def test_a_result_is_given_its_tools_name(name):
    template = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls or '' }}"
        "{% if m.role == 'tool' %} from {{ " + name + " }};{% endif %}{% endfor %}"
    )
    prompt, changes = await fitted(template, user("q"), TWO_CALLS, result(0, "a"), result(1, "b"))
    assert prompt.endswith("a from lookup;b from clock;") and changes == ("result_name",)


async def test_nemo_keeps_its_system_prompt_in_a_tool_loop():
    opening = [system("Be brief"), user("q")]
    first, _ = await fitted(support.NEMO, *opening, tools=TOOLS)
    step = [calling(("clock", {})), result(0, "noon")]
    second, _ = await fitted(support.NEMO, *opening, *step, tools=TOOLS)
    assert "Be brief" in first and second.startswith(first)


@pytest.mark.parametrize("template", [support.QWEN_3_5, support.MISTRAL_SMALL, support.LLAMA])
async def test_a_system_prompt_and_tools_need_no_user(template):
    prompt, changes = await fitted(template, system("Write a haiku."), tools=TOOLS)
    assert "Write a haiku." in prompt and "Runs clock." in prompt and changes == ("no_user",)


@pytest.mark.parametrize(
    ("asked", "sent"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")],
)
async def test_the_nearest_effort(asked, sent):
    template = (
        "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}"
        "{{ raise_exception('No') }}{% endif %}{{ messages[0].content }} {{ reasoning_effort }}"
    )
    for fields in (
        {"reasoning_effort": asked},
        {"chat_template_kwargs": {"reasoning_effort": asked}},
    ):
        prompt, changes = await fitted(template, user("q"), **fields)
        assert prompt == f"q {sent}" and ("effort" in changes) == (asked != sent)


@pytest.mark.parametrize("fields", [{}, {"chat_template_kwargs": {"enable_thinking": False}}])
@pytest.mark.parametrize(
    ("template", "before", "prefill"),
    [
        (support.QWEN_3_5, "assistant\n", "<think>\nFirst, "),
        (support.QWEN_3_5, "assistant\n", "<think>\n"),
        (support.QWEN_3, "assistant\n", "<think>\nFirst,"),
        (support.QWEN_3, "assistant\n", "<think>\nSure.\n</think>\n\nIt is"),
        (support.QWEN_3, "assistant\n", "<think>\nSure.\n</think>\n\n"),
        (support.MINISTRAL, "[/INST]", "[THINK]First,"),
        (support.GEMMA, "model\n", "<|channel>thought\nFirst,"),
        (support.GPT_OSS, "<|start|>assistant", "<|channel|>analysis<|message|>First,"),
    ],
)
async def test_a_prefill_with_the_thinking_tag_is_one_thought(template, before, prefill, fields):
    prompt, changes = await fitted(template, user("q"), reply(prefill), **fields)
    assert prompt.endswith(before + prefill) and changes == ("thinking_prefill",)


def without_images(*messages):
    return rewrites.leave_out_media(Call(CHAT, {"messages": list(messages)}), {"vision"})


@pytest.mark.parametrize(
    "messages",
    [
        [user([IMAGE]), reply("What?"), user("Never mind")],
        [user("Look"), calling(("lookup", {})), result(0, [IMAGE]), user("Never mind")],
    ],
)
def test_an_old_image_becomes_a_note(messages):
    sent = str(without_images(*messages).body)
    assert "cannot read images" in sent and "image_url" not in sent


@pytest.mark.parametrize(
    "messages",
    [
        [user("Hi"), reply("Hi"), user([IMAGE]), user("What is it?"), reply("It is")],
        [user("Look"), calling(("lookup", {})), result(0, [IMAGE])],
    ],
)
def test_a_new_image_is_refused(messages):
    with pytest.raises(RequestError, match=r"messages\.2\.content: this model cannot read images"):
        without_images(*messages)


ODD = st.sampled_from([None, 5, "", "<think>", [], [5], {}, [{"type": "text"}], [IMAGE], [{}]])
CALLS = st.fixed_dictionaries(
    {"function": st.fixed_dictionaries({"name": st.just("f")}, optional={"arguments": ODD})},
    optional={"id": ODD},
)
FIELDS = dict.fromkeys(["content", "reasoning_content", "tool_call_id", "name"], st.just("a") | ODD)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "tool"])},
    optional=FIELDS | {"tool_calls": st.lists(CALLS, max_size=2) | ODD},
)


@given(st.lists(MESSAGES, min_size=1, max_size=3), ODD)
def test_malformed_messages_neither_raise_nor_are_changed_in_place(messages, odd):
    body = {"messages": messages, "reasoning_effort": odd, "chat_template_kwargs": odd}
    before = copy.deepcopy(body)
    for some in (messages, messages[:1]):
        assert rewrites.fit_to_template(Call(CHAT, body | {"messages": some}), EVERY_RULE).body[
            "messages"
        ]
    assert body == before
