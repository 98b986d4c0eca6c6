"""What models really write, which is not always what their templates do."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.models.templates.scanner import Scanner, words
from tests.engine.chat.support import (
    FAMILIES,
    GEMMA,
    GLM_4_6,
    GLM_4_7,
    GPT_OSS,
    LLAMA,
    NEMO,
    QWEN_2,
    QWEN_3,
    QWEN_3_5,
    QWEN_CODER,
    V3_2,
    calling,
    cut,
    decoded,
    function_calls,
    prepare,
    read,
    tool,
    written_by_template,
)

TOOLS = [
    tool(
        "f",
        s={"type": "string"},
        n={"type": "integer"},
        u={"anyOf": [{"type": "string"}, {"type": "null"}]},
    )
]
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
F1 = [("f", {"n": 1})]


def xml(**arguments):
    tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


def parsed(name, text, **body):
    turn = prepare(name, **{"tools": TOOLS} | body)
    reasoning, content, calls = read(turn, text)
    assert read(turn, [text]) == (reasoning, content, calls)
    return reasoning, content, decoded(calls)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        (QWEN_2, {}),
        (QWEN_2, {"tools": TOOLS, "tool_choice": "none"}),
        (QWEN_3, {"reasoning_effort": "none"}),
        (QWEN_3_5, {"reasoning_format": "none"}),
    ],
)
def test_plain_text_passes_through_at_once(name, body):
    parser = prepare(name, **body).parser()
    for piece in ["\n ", "<think>", "a</think>", "<tool_", " \n"]:
        assert parser.feed(piece) == [{"content": piece}]
    assert parser.finish() == []


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "content"),
    [
        (QWEN_3, "<think>\na\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
        (QWEN_3, "\nsay <think>", "", "\nsay <think>"),
        (QWEN_3, "<think>\nnever done </thi", "never done </thi", ""),
        (QWEN_3, f"<think>{CALL}</think>", CALL, ""),
        (QWEN_3_5, "opened by the prompt\n</think>\n\nc", "opened by the prompt", "c"),
        (GLM_4_6, "\n<think>a</think>\nc", "a", "c"),
        (GEMMA, "<|channel>thought\na<channel|>c", "a", "c"),
        (
            GPT_OSS,
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>c",
            "a",
            "c",
        ),
        (GPT_OSS, "<|channel|>analysis<|message|>a<|end|><|start|>assistant", "a", ""),
        (GPT_OSS, "no header <|channel|>half of one", "", "no header <|channel|>half of one"),
    ],
)
def test_thinking_is_split_from_the_answer(name, text, reasoning, content):
    assert parsed(name, text) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (QWEN_2, f"One moment.\n{CALL}\n", ("", "One moment.", F1)),
        (QWEN_2, f"a\n{CALL}\nb", ("", "a\nb", F1)),
        (QWEN_2, '<tool_call>{"arguments":{"n":1},"name":"f"}</tool_call>', ("", "", F1)),
        (QWEN_2, r'<tool_call>{"name":"f","arguments":"{\"n\":1}"}', ("", "", F1)),
        (QWEN_2, '<tool_call>{"name": "f", "arguments": {"n": 1}\n</tool_call>', ("", "", F1)),
        (QWEN_2, '<tool_call>{"name": "g"}</tool_call>', ("", "", [("g", {})])),
        (LLAMA, ' {"type": "function", "name": "f", "parameters": {"n": 1}}', ("", "", F1)),
        (LLAMA, '{"name": "f", "parameters": {"n": 1}}; ' * 2, ("", "", F1 * 2)),
        (NEMO, '[TOOL_CALLS] [ {"name": "f", "arguments": {"n": 1}} ] ok', ("", "ok", F1)),
        (QWEN_CODER, "<function=f><parameter=n>1</parameter></function>", ("", "", F1)),
        (QWEN_CODER, xml(n=1).replace("</function>", ""), ("", "", F1)),
        (QWEN_3_5, f"left open\n{xml(n=1)}", ("left open", "", F1)),
        (GEMMA, '<|tool_call>call:f{ <|"|>n<|"|>: 1 }<tool_call|>', ("", "", F1)),
        (
            GPT_OSS,
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}',
            ("", "Wait.", F1),
        ),
    ],
)
def test_calls_are_found_in_the_forms_that_models_stray_into(name, text, expected):
    assert parsed(name, text) == expected


def test_the_schema_decides_whether_raw_text_is_a_string():
    _, _, calls = parsed(QWEN_CODER, xml(s=" 12\n", n=12, u=12, extra="[1]") + xml(n="x", u="None"))
    assert [arguments for _, arguments in calls] == [
        {"s": " 12\n", "n": 12, "u": "12", "extra": [1]},
        {"n": "x", "u": None},
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (QWEN_2, "Use <tool_call> tags. \n"),
        (QWEN_2, '<tool_call>\n{"nam": "f"}\n</tool_call>'),
        (QWEN_2, '<tool_call>{"arguments": {"n": 1}}</tool_call>'),
        (QWEN_2, r'<tool_call>{"name": "\ud800", "arguments": {}}'),
        (QWEN_2, '<tool_call>{"name": "f", "argum'),
        (QWEN_2, "ends in <tool_"),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, 'Like so: {"name": "f", "parameters": {}}'),
        (GLM_4_7, "</think>The <tool_call> tag begins a call."),
        (V3_2, "</think>\n<｜DSML｜function_calls>\nnothing"),
        (GEMMA, "<|tool_call>call:f(1)"),
    ],
)
def test_what_is_not_a_call_stays_in_the_content(name, text):
    assert parsed(name, text) == ("", text.removeprefix("</think>").lstrip(), [])


def test_a_client_that_wants_one_call_gets_the_first():
    assert parsed(QWEN_2, CALL + CALL.replace("1", "2"), parallel_tool_calls=False)[2] == F1


def test_every_call_has_its_own_id():
    turn = prepare(QWEN_2, tools=TOOLS)
    deltas = turn.parser().feed(CALL * 2) + turn.parser().feed(CALL)
    assert len({delta["tool_calls"][0]["id"] for delta in deltas}) == 3


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=60)
@given(data=st.data())
def test_any_text_parses_the_same_however_it_is_split_and_none_is_lost(name, data):
    turn = prepare(name, tools=TOOLS)
    whole = written_by_template(name, calling(("f", {"s": "~"})), TOOLS, reasoning_effort="none")
    noise = [*words(turn.shape.markers()), *'~~f{}[]",:\\ \n<', '"name"', '"arguments"']
    fragment = st.builds(
        lambda a, b: whole[a:b], st.sampled_from([0, 0, 5, 20]), st.integers(0, 160)
    )
    text = "".join(data.draw(st.lists(st.sampled_from(noise) | fragment, max_size=12)))
    result = read(turn, [text])
    assert read(turn, text) == result
    assert read(turn, cut(text, data.draw(st.lists(st.integers(0, 999), max_size=6)))) == result
    if name not in (GPT_OSS, NEMO):  # whose headers and ids may hold anything, and are not kept
        assert str(result).count("~") == text.count("~")


@pytest.mark.parametrize(
    ("name", "opening", "repeated"),
    [
        (QWEN_2, "", " "),
        (QWEN_2, "", "<tool_call>"),
        (QWEN_2, '<tool_call>{"arguments": {"s": "', "\\\\"),
        (QWEN_3, "<think>a", "\n"),
        (QWEN_CODER, "<function=f><parameter=n>", "</param"),
        (GEMMA, "<|tool_call>call:f{a:", "["),
        (GPT_OSS, "<|channel|>", "a"),
    ],
)
def test_parsing_work_grows_in_proportion_to_the_text(name, opening, repeated, monkeypatch):
    turn, push, kept = prepare(name, tools=TOOLS), Scanner.push, []

    def push_and_measure(scanner, text):
        push(scanner, text)
        kept.append(len(scanner._text))

    def work(count):
        """The calls that it makes, and the characters that it keeps from piece to piece."""
        kept.clear()
        pieces = [opening, *[repeated] * count, repeated * count]
        return function_calls(lambda: read(turn, pieces)), sum(kept)

    monkeypatch.setattr(Scanner, "push", push_and_measure)
    for short, long in zip(work(100), work(800), strict=True):
        assert long < 9 * short
