"""Tool calls through a llama-server are the engine's, where its own parser would get them wrong."""

import base64
import json
from contextlib import ExitStack

import pytest

from bench import tools
from tests.e2e.llama_server.test_answers import CHAT, KEY, MESSAGES, ask, writing
from tests.engine.chat.support import GEMMA, QWEN_3_5, calling, results, template_path, tool
from tests.support import scripted_model
from tests.support.servers import (
    chat,
    computed,
    gateway,
    llama_server,
    post,
    system,
    text,
    through,
    user,
)
from tests.support.teams import keys_toml

MODE = {"enum": ["new", "append"]}
TOOLS = [tool("write", ["text"], text={"type": "string"}, mode=MODE), tool("stop")]
VALUE = "<a>\n</parameter>\n</think><channel|>b"
AT_ONCE = {"chat_template_kwargs": {"enable_thinking": False}}
CONTROL = ("<tool_call>", "</think>", "<|channel>", "<channel|>", "<|tool_call>", '<|"|>')
SPELLING = scripted_model.spelling(CONTROL)
PIXEL = base64.b64encode(b"P6 1 1 255\n\0\0\0").decode()


class Qwen:
    """By the chat route."""

    name, opening, closing = QWEN_3_5, "", "\n</think>\n\n"

    @staticmethod
    def call(value, mode="new"):
        arguments = {"text": value, "mode": mode}.items()
        tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments)
        return f"<tool_call>\n<function=write>\n{tags}</function>\n</tool_call>"


class Gemma:
    """By the completion route."""

    name, opening, closing = GEMMA, "<|channel>thought\n", "\n<channel|>"

    @staticmethod
    def call(value, mode="new"):
        return f'<|tool_call>call:write{{mode:<|"|>{mode}<|"|>,text:<|"|>{value}<|"|>}}<tool_call|>'


def thought(family):
    return f"Draft:\n{family.call('drafted', 'unlisted')}\nNo."


def scripts(family):
    thinking = family.opening + thought(family) + family.closing
    return {
        "answer": thinking + "Hello. Bye",
        "call": thinking + family.call(VALUE),
        "stray": "So: " + family.call("a", "unlisted"),
        "unclosed": family.opening + "Go.\n" + family.call("last"),
    }


@pytest.fixture(scope="module", params=["packaged", "matching"])
def build(request):
    return request.param


@pytest.fixture(scope="module")
def server(build, models, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("raw"), getattr(tools, f"{build}_llama_server")()
    (config := folder / "keys.toml").write_text(keys_toml("red", "green"))
    texts = [script for family in (Qwen, Gemma) for script in scripts(family).values()]
    choosing = scripted_model.write(model := folder / "scripted.gguf", texts, CONTROL)
    scripted_model.write_projector(eyes := folder / "eyes.gguf")
    flags = {f.name: (model, "--mmproj", eyes, *templated(f.name)) for f in (Qwen, Gemma)}
    flags["ling"] = (models["hybrid"], "-np", 1, *templated("inclusionai-ling-3.0-flash"))
    flags["hybrid"] = (models["hybrid"], "-np", 1, *templated(QWEN_3_5))
    switch = "{% set enable_thinking = not ('/no_think' in messages[-1].content) %}"
    (switching := folder / "switch.jinja").write_text(switch + template_path(QWEN_3_5).read_text())
    flags["switch"] = (model, "--chat-template-file", switching)
    with ExitStack() as stack:
        upstreams = {
            n: stack.enter_context(llama_server(*its, "-c", 16384, "--alias", n, program=program))
            for n, its in flags.items()
        }
        front = stack.enter_context(gateway(*through(*upstreams.values()), "--config", config))
        front.choosing, front.upstreams = choosing, upstreams
        yield front


def templated(name):
    return "--chat-template-file", template_path(name)


def reciting(server, family, script):
    return {"model": family.name, "tools": TOOLS} | server.choosing[scripts(family)[script]]


def calls(said):
    return [(name, json.loads(arguments)) for name, arguments in said.calls]


each_family = pytest.mark.parametrize("family", [Qwen, Gemma])
whole_and_streamed = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@each_family
@whole_and_streamed
def test_a_call_that_is_only_drafted_is_not_made(server, family, streams):
    said = ask(server, CHAT, streams, **reciting(server, family, "answer"))
    assert (said.thinking, said.text, said.calls) == (thought(family), "Hello. Bye", [])
    assert said.ending == ("stop", None)


@each_family
@pytest.mark.parametrize("choice", ["auto", "required", {"function": {"name": "write"}}])
def test_a_value_may_hold_its_closing_tag(server, family, choice):
    earlier = calling(("stop", {}))
    for streams, history in ((False, []), (True, [earlier, *results(earlier)])):
        fields = reciting(server, family, "call") | {"tool_choice": choice}
        said = ask(server, CHAT, streams, [user("Hi"), *history], **fields)
        assert (said.thinking, said.text, said.ending[0]) == (thought(family), "", "tool_calls")
        assert calls(said) == [("write", {"text": VALUE, "mode": "new"})]


@each_family
def test_a_call_counts_if_it_ends_a_thought_that_was_never_closed(server, family):
    said = ask(server, CHAT, True, **reciting(server, family, "unclosed"))
    assert (said.thinking, calls(said)) == ("Go.", [("write", {"text": "last", "mode": "new"})])


@each_family
def test_on_auto_a_call_keeps_to_its_schema(server, family):
    said = ask(server, CHAT, False, limit=80, **reciting(server, family, "stray"), **AT_ONCE)
    assert said.text.startswith("So:") and said.calls[0][0] == "write"
    assert any(f'"mode": "{mode}"' in said.calls[0][1] for mode in MODE["enum"])


@each_family
def test_a_clients_grammar_takes_the_place_of_ours(server, family):
    fields = {"model": family.name, "tools": TOOLS} | AT_ONCE | writing(family.call("a", "odd"))
    assert calls(ask(server, CHAT, False, **fields)) == [("write", {"text": "a", "mode": "odd"})]
    forced = fields | {"messages": [user("Hi")], "tool_choice": "required"}
    assert post(server, CHAT, forced, KEY).json()["error"]["param"] == "grammar"


@each_family
def test_stop_strings_logprobs_and_anthropics_api_work_beside_tools(server, family):
    fields = reciting(server, family, "answer")
    scored = ask(server, CHAT, True, logprobs=True, **fields)
    assert "".join(score["token"] for score in scored.logprobs) == scripts(family)["answer"]
    assert len(scored.logprobs) + 1 == scored.generated

    fields["tools"] = [{"name": "write", "input_schema": TOOLS[0]["function"]["parameters"]}]
    fields["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    stopped = ask(server, MESSAGES, False, limit=2000, stop=["."], **fields)
    assert (stopped.thinking, stopped.text) == (thought(family), "Hello")
    assert stopped.ending == ("stop_sequence", ".")


@each_family
def test_each_choice_is_parsed_by_itself(server, family):
    body = {"messages": [user("Hi")], "n": 2} | reciting(server, family, "call")
    two, one = (post(server, CHAT, body | {"n": n}, KEY).json() for n in (2, 1))
    made = [c["function"] for choice in two["choices"] for c in choice["message"]["tool_calls"]]
    assert made == [one["choices"][0]["message"]["tool_calls"][0]["function"]] * 2
    assert two["usage"]["completion_tokens"] == 2 * one["usage"]["completion_tokens"]
    assert two["usage"]["prompt_tokens"] == one["usage"]["prompt_tokens"]


@each_family
@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_a_prefill_is_continued(server, family, field):
    is_thought = field == "reasoning_content"
    messages = [user("Hi"), {"role": "assistant", "content": ""} | {field: "It is"}]
    reply = "so" + family.closing * is_thought + family.call("a")
    said = ask(server, CHAT, False, messages, model=family.name, tools=TOOLS, **writing(reply))
    assert (said.thinking, said.text) == (("so", "") if is_thought else ("", "so"))
    assert calls(said) == [("write", {"text": "a", "mode": "new"})]


def test_a_word_in_a_message_may_switch_thinking_off(server):
    fields = {"model": "switch", "tools": TOOLS} | writing("Hi")
    on, off = (ask(server, CHAT, False, [user(word)], **fields) for word in ("so", "/no_think"))
    assert (on.thinking, on.text, off.thinking, off.text) == ("Hi", "", "", "Hi")


def test_arguments_may_be_a_wide_union(server):
    def kind(name, type_):
        return {"properties": {"mode": {"const": name}, "text": {"type": type_}}}

    kinds = [kind(f"other{number}", "integer") for number in range(20)] + [kind("new", "string")]
    tools = [{"type": "function", "function": {"name": "write", "parameters": {"oneOf": kinds}}}]
    fields = reciting(server, Qwen, "call") | {"tools": tools, "tool_choice": "required"}
    said = ask(server, CHAT, True, **fields)
    assert calls(said) == [("write", {"text": VALUE, "mode": "new"})]


@each_family
def test_unsplit_thinking_is_just_what_the_model_wrote(server, family):
    reply = family.opening + "Hm" + family.closing + "Hi"
    fields = {"model": family.name, "tools": TOOLS, "reasoning_format": "none"} | writing(reply)
    said = ask(server, CHAT, False, **fields)
    assert (said.thinking, said.text) == ("", reply)


@pytest.mark.parametrize(("model", "length"), [(QWEN_3_5, 5), (GEMMA, 5), ("ling", 20)])
def test_a_thinking_budget_ends_the_thought(server, model, length):
    fields = {"model": model, "tools": TOOLS, "thinking_budget_tokens": 5} | SPELLING
    if model == "ling":
        fields["logit_bias"] = [["a", 50]]
    if model == GEMMA:
        fields["grammar"] = f"root ::= {json.dumps(Gemma.opening)} .*"
    said = ask(server, CHAT, False, limit=60, **fields)
    assert length - 1 <= len(said.thinking) <= length and said.text.startswith("aaa")


@each_family
def test_markers_are_seen_though_they_are_control_tokens(server, family):
    reply = family.opening + "Hm" + family.closing + family.call("x")
    said = ask(server, CHAT, False, model=family.name, tools=TOOLS, **writing(reply), **SPELLING)
    assert (said.thinking, calls(said)) == ("Hm", [("write", {"text": "x", "mode": "new"})])
    assert said.generated < len(reply) - 10


@each_family
def test_an_image_reaches_the_model(server, family):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXEL}"}}
    messages, fields = [user([image])], reciting(server, family, "answer") | {"ignore_eos": False}
    seen = chat(server, messages, KEY, max_tokens=200, **fields)
    by_the_server = chat(server, messages, KEY, **fields, tool_choice="none")
    assert (seen.text, seen.prompt) == ("Hello. Bye", by_the_server.prompt)


@pytest.mark.parametrize("model", ["hybrid", "ling"])
def test_a_hybrid_model_goes_back_to_the_start_of_the_users_message(server, build, model):
    def first_turn(seed):
        messages = [system(text("shared", 100)), user(text(seed, 600))]
        return chat(server, messages, KEY, model=model, tools=TOOLS, max_tokens=1)

    before = computed(server.upstreams[model])
    first, second = first_turn(1), first_turn(2)
    assert second.computed < 670 or build == "packaged"  # which keeps no such checkpoint
    assert computed(server.upstreams[model]) - before == first.computed + second.computed


@each_family
def test_the_prompt_is_the_usual_one_and_stays_within_its_scope(server, family):
    """This comes last, since a server that two scopes have used gives one choice only."""
    messages = [user(text("scoped", 300))]
    fields = reciting(server, family, "call") | {"max_tokens": 1}
    plain = chat(server, messages, "green", **fields, tool_choice="none")
    warm = chat(server, messages, "green", **fields)
    other = chat(server, messages, "red", **fields)
    assert (warm.prompt, warm.computed, other.cached) == (plain.prompt, 1, 0)
