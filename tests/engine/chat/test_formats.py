"""Each tool format, against the template of a real model that uses it."""

import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.chat import support
from tests.engine.chat.support import (
    FAMILIES,
    QUESTION,
    calling,
    chat_for,
    cut,
    decoded,
    prepare,
    read,
    results,
    tool,
    vocabulary,
)

# The keys are in alphabetical order, which is how Gemma's template writes them.
EDIT = tool(
    "edit",
    ["body"],
    body={"type": "string"},
    count={"type": "integer"},
    force={"type": "boolean"},
    limit={"anyOf": [{"type": "number"}, {"type": "null"}]},
    mode={"type": "string", "enum": ["a", "a b"]},
    ranges={"type": "array", "items": {"$ref": "#/$defs/range"}},
)
EDIT["function"]["parameters"]["$defs"] = {
    "range": tool("", ["start"], label={"type": "string"}, start={"type": "integer"})["function"][
        "parameters"
    ]
}
TOOLS = [EDIT, tool("edit.undo")]
ONE_CALL_AT_A_TIME = {support.LLAMA, support.GPT_OSS}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}

texts = st.lists(st.sampled_from([*'a1 \n\t"\\{}[]<>,:é😀', "true", "</", "<tool"])).map("".join)
ranges = st.builds(lambda label, start: {"label": label, "start": start}, texts, st.integers(-9, 9))
edits = st.fixed_dictionaries(
    {"body": texts},
    optional={
        "count": st.integers(-(10**9), 10**9),
        "force": st.booleans(),
        "limit": st.sampled_from([None, 2, -0.5]),
        "mode": st.sampled_from(["a", "a b"]),
        "ranges": st.lists(ranges, max_size=2),
    },
).map(lambda arguments: dict(sorted(arguments.items())))
calls = st.lists(
    st.tuples(st.just("edit"), edits) | st.just(("edit.undo", {})), min_size=1, max_size=3
)
cuts = st.lists(st.integers(0, 999), max_size=12)


written_by_template = partial(support.written_by_template, tools=TOOLS)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15)
@given(calls=calls, cuts=cuts)
def test_a_rendered_call_parses_back_and_fits_the_grammar(name, calls, cuts):
    calls = calls[:1] if name in ONE_CALL_AT_A_TIME else calls
    text = written_by_template(name, calling(*calls), **NO_THINKING)
    turn = prepare(name, tools=TOOLS, **NO_THINKING)
    for pieces in ([text], text, cut(text, cuts)):
        reasoning, content, found = read(turn, pieces)
        assert (reasoning, content, decoded(found)) == ("", "", calls)
    for markers in ("text", "control", "user"):
        turn = prepare(chat_for(name, markers), tools=TOOLS, tool_choice="required", **NO_THINKING)
        assert vocabulary(markers).accepts(turn.grammar, text)


@pytest.mark.parametrize("markers", ["text", "control", "user"])
@pytest.mark.parametrize(
    "name",
    [
        *[support.QWEN_3, support.QWEN_3_5, support.MINISTRAL, support.GPT_OSS, support.GEMMA],
        *[support.GLM_4_6, support.GLM_4_7, support.V3_2, support.V4],
    ],
)
def test_thinking_may_come_before_a_forced_call(name, markers):
    call, thought = ("edit", {"body": "x"}), "First <this>,\nthen that."
    text = written_by_template(name, calling(call, reasoning_content=thought))
    turn = prepare(chat_for(name, markers), tools=TOOLS, tool_choice="required")
    reasoning, content, found = read(turn, text)
    assert (reasoning, content, decoded(found)) == (thought, "", [call])
    assert vocabulary(markers).accepts(turn.grammar, text)
    assert turn.visible >= set(vocabulary(markers).tokens(text)) - set(range(256))


@pytest.mark.parametrize("markers", ["text", "control", "user"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_that_knows_nothing_still_makes_the_named_call(name, markers):
    sizes = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}
    word = {"type": "string", "minLength": 1, "maxLength": 3}
    tools = [
        *TOOLS,
        tool("pick", ["sizes", "word"], sizes=sizes, unit={"enum": [1, "C"]}, word=word),
    ]
    choice = {"type": "function", "function": {"name": "pick"}}
    # A prefill leaves no room for thinking, which such a model would never finish.
    messages, opening = [QUESTION, {"role": "assistant", "content": "Sure."}], b""
    if name == support.GPT_OSS:
        messages, opening = [QUESTION], b" to="
    turn = prepare(chat_for(name, markers), messages=messages, tools=tools, tool_choice=choice)
    for seed in range(3):
        text = vocabulary(markers).babble(turn.grammar, seed, opening)
        _, content, found = read(turn, text)
        [(called, arguments)] = decoded(found)
        assert (content, called) == ("", "pick")
        assert arguments.pop("unit", 1) in (1, "C")
        assert 1 <= len(arguments.pop("word")) <= 3
        assert [type(size) for size in arguments.pop("sizes")] in ([bool], [bool, bool])
        assert not arguments


@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_refuses_what_the_request_rules_out(name):
    def allowed(*calls, **body):
        turn = prepare(name, **{"tools": TOOLS, "tool_choice": "required"} | NO_THINKING | body)
        text = written_by_template(name, calling(*calls), **NO_THINKING) if calls else "No."
        return vocabulary("text").accepts(turn.grammar, text)

    edit = ("edit", {"body": "x"})
    assert allowed(edit, parallel_tool_calls=False)
    assert not allowed()
    assert not allowed(("other", {}))
    assert not allowed(("edit", {"count": 1}))
    assert not allowed(("edit", {"body": "x", "count": "many"}))
    assert not allowed(("edit", {"body": "x", "mode": "b"}))
    assert not allowed(edit, tool_choice={"function": {"name": "edit.undo"}})
    if name not in ONE_CALL_AT_A_TIME:
        assert not allowed(edit, edit, parallel_tool_calls=False)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_long_argument_streams_before_it_ends(name):
    text = written_by_template(name, calling(("edit", {"body": "one two"})), **NO_THINKING)
    parser = prepare(name, tools=TOOLS, **NO_THINKING).parser()
    [delta] = parser.feed(text[: text.index(" two")])
    assert delta["tool_calls"][0]["function"] == {"name": "edit", "arguments": '{"body": "one'}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_is_cut_short_cannot_be_run_but_can_be_sent_back(name):
    text = written_by_template(name, calling(("edit", {"body": "one two"})), **NO_THINKING)
    turn = prepare(name, tools=TOOLS, **NO_THINKING)
    _, _, [(_, arguments)] = read(turn, text[: text.index(" two")])
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)
    message = calling(("edit", {}))
    message["tool_calls"][0]["function"]["arguments"] = arguments
    prompt = prepare(name, tools=TOOLS, messages=[QUESTION, message, *results(message)]).prompt
    assert '"one' in prompt.replace("\\", "")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_model_is_told_about_its_tools(name):
    assert "Runs edit.undo." in prepare(name, tools=TOOLS).prompt


@pytest.mark.parametrize(
    "name", ["llama-cpp-deepseek-r1", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"]
)
def test_templates_that_want_calls_in_an_older_shape_get_them(name):
    message = calling(("edit", {"body": "é"}), content="")
    prompt = prepare(name, tools=TOOLS, messages=[QUESTION, message, *results(message)]).prompt
    assert 'edit\n```json\n{"body": "' in prompt
