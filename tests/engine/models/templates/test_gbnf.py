"""The grammars that a llama-server is given, as llama.cpp itself follows them."""

import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.llama.model import Model
from engine.llama.samplers import Gbnf as Follower
from engine.models.templates import limits
from engine.models.templates.gbnf.replies import reply_grammar
from engine.models.templates.gbnf.writer import Gbnf
from engine.protocol.errors import RequestError
from tests.engine.chat.support import (
    GEMMA,
    GLM_4_7,
    MINISTRAL,
    QWEN_3_5,
    QWEN_CODER,
    V4,
    calling,
    prepare,
    read,
    tool,
)
from tests.engine.chat.test_every_template import written
from tests.support.tiny_models import SPECIAL

FORMATS = [QWEN_3_5, QWEN_CODER, GLM_4_7, V4, GEMMA, MINISTRAL]
FORMATS += ["MiniMax-M3", "Kimi-K3", "muse-glimmer", "Cohere2MoE", "openbmb-MiniCPM5-1B"]
FIRST_BYTE, END = len(SPECIAL), "<end>"


@pytest.fixture(scope="module")
def vocabulary(models):
    model = Model(models["full"], settings=None)
    yield model.vocabulary


@pytest.fixture(scope="module")
def refusal(vocabulary):
    def up_to_the_first_forbidden_character(grammar, text):
        follower = Follower(vocabulary, grammar)
        for at, character in enumerate(text):
            for byte in character.encode():
                if not follower.allows(FIRST_BYTE + byte):
                    return text[: at + 1]
                follower.accept(FIRST_BYTE + byte)
        return None if follower.allows(vocabulary.eos) else END

    return up_to_the_first_forbidden_character


@pytest.fixture(scope="module")
def babble(vocabulary):
    def to_the_end(grammar, seed, opening=""):
        follower, random = Follower(vocabulary, grammar), np.random.default_rng(seed)
        text, weights = opening, np.ones(128)
        weights[[*b'"]},']] = 20
        for byte in opening.encode():
            follower.accept(FIRST_BYTE + byte)
        while not (forbidden := follower.forbidden())[FIRST_BYTE:][:128].all():
            odds = weights * ~forbidden[FIRST_BYTE:][:128]
            byte = int(random.choice(128, p=odds / odds.sum()))
            follower.accept(FIRST_BYTE + byte)
            text += chr(byte)
        return text

    return to_the_end


def for_json(schema):
    gbnf = Gbnf()
    return gbnf.grammar(gbnf.json(schema))


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", FORMATS)
def test_calls_are_held_to_their_schemas_and_drafts_are_not(refusal, name, choice):
    def refused(*calls, thought=""):
        message = calling(*calls, content="", reasoning_content=thought)
        turn, text = written(name, message, tool_choice=choice, reasoning_effort="high")
        return refusal(reply_grammar(turn.shape), text.removesuffix("<|close|>message<|sep|>"))

    good = ("edit", {"body": "é\n</parameter>\n</arg_value> b\n", "count": 1, "mode": "a b"})
    _, draft = written(name, calling(("absent", {"body": 5}), content=""))
    thinking = prepare(name).shape.thinking
    draft = draft.rpartition(thinking.closing.strip())[2] if thinking else ""
    assert refused(("edit.undo", {}), good, thought=draft) is None
    assert refused(good, ("edit", {"body": "x", "mode": "kelvin"}), thought=draft).endswith("k")
    assert "7" not in refused(("edit", {"count": 777}))[-3:]
    assert refused(("absent", {})).endswith("a")


@pytest.mark.parametrize("name", FORMATS)
def test_an_answer_is_free_on_auto_and_forbidden_when_a_call_is_required(refusal, name):
    message = {"role": "assistant", "content": "Write `<tool_call>`." * (name == QWEN_3_5) + "So."}
    for choice in ("auto", "required"):
        turn, text = written(name, message, tool_choice=choice)
        assert (refusal(reply_grammar(turn.shape), text) is None) == (choice == "auto")


@pytest.mark.parametrize("opening", ["So.<tool_call>", "<function=", "As `<tool_call>\n<function="])
def test_a_call_that_is_begun_must_be_finished(refusal, opening):
    grammar = reply_grammar(prepare(QWEN_CODER, tools=[tool("f")]).shape)
    assert (refusal(grammar, opening), refusal(grammar, opening + "xy")) == (END, opening + "x")


@pytest.mark.parametrize(
    ("schema", "fits", "does_not"),
    [
        ({"maxLength": 4}, ["", "abcd", "a\n", "<"], ["abcde"]),
        ({"minLength": 2}, ["ab", "ab\n</parameter>\nc"], ["", "a"]),
        ({"maxLength": 500}, ["<a></parameter>\n</parameter>\nb"], ["a" * 501]),
        ({"maxLength": 2**53}, ["a" * 3000], []),
        ({"pattern": r"^[a-c]+\.py$"}, ["ab.py"], ["abd.py", "ab"]),
        ({"pattern": r"^(?!x)\w+$"}, ["x y"], []),
    ],
)
def test_raw_text_is_held_to_its_keywords(refusal, schema, fits, does_not):
    tools = [tool("f", ["a"], a={"type": "string"} | schema)]
    for value in fits + does_not:
        turn, text = written(QWEN_CODER, calling(("f", {"a": value}), content=""), tools=tools)
        assert (refusal(reply_grammar(turn.shape), text) is None) == (value in fits), value
        assert json.loads(read(turn, [text])[2][0][1]) == {"a": value}


@pytest.mark.parametrize("characters", [0, 7, 2500])
def test_a_thought_may_be_bounded(refusal, characters):
    grammar = reply_grammar(prepare(QWEN_3_5, tools=[tool("f")]).shape, characters)
    for length in {0, characters // 2, characters}:
        assert refusal(grammar, "a" * length + "</think>Hi") is None
    assert len(refusal(grammar, "a" * 3000)) == characters + 1


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}, "v": {"const": [1]}}}
SCHEMAS = [
    {"type": "array", "items": {"enum": ['"', 1, None, {"a": [2]}]}, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"type": "null"}], "items": False},
    {"type": "string", "pattern": r'^(\d{2}|[^a-z\s]"\\)+-[\]^-]?$'},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "string", "format": "uuid"},
    {"type": "integer", "exclusiveMinimum": -12.5, "exclusiveMaximum": 3},
    {"type": "number", "minimum": 0},
    {"type": "object", "additionalProperties": {"type": "boolean"}},
    {"properties": {"a\n": {"type": "null"}, "b": {"type": "boolean"}}, "required": ["b"]},
    {"$ref": "#/$defs/Node", "$defs": {"Node": NODE}},
    {"allOf": [{"properties": {"a": {"const": 1}}}, {"required": ["a"]}], "type": "object"},
    {"oneOf": [{"type": "boolean"}, {"type": "array", "maxItems": 0}]},
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_model_that_knows_nothing_writes_valid_json(babble, schema):
    for seed in range(5):
        value = json.loads(babble(for_json(schema), seed))
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


@settings(max_examples=40)
@given(st.lists(st.integers(-1200, 1200) | st.integers(-(2**53), 2**53), min_size=3, max_size=3))
def test_integers_keep_to_their_range(refusal, numbers):
    low, high = sorted(numbers[:2])
    grammar = for_json({"type": "integer", "minimum": low, "maximum": high})
    for number in (low - 1, low, (low + high) // 2, high, high + 1, numbers[2], 0):
        assert (refusal(grammar, str(number)) is None) == (low <= number <= high)


ODD_PATTERNS = ["(", "^(a*)*$", r"^(a)\1$", "^[^\\s\\S]$", "^a{99999999999}$", "^\0$", "^(?i:a)$"]
ODD_PATTERNS += ["^" + "(" * depth + "a" + "|b)+" * depth + "$" for depth in (48, 200)]


@pytest.mark.parametrize("name", [QWEN_CODER, GEMMA, MINISTRAL, "MiniMax-M3"])
def test_no_schema_is_fatal(vocabulary, name):
    odd = [{"type": "string", "pattern": pattern} for pattern in ODD_PATTERNS]
    odd += [{"type": "strnig"}, {"$ref": "#"}, {"$ref": "#/absent"}, {"enum": []}, True, 5]
    odd += [{"enum": ["\0", "]\\-\U000e0001"]}, {"minimum": 1e308}, {"minimum": 2, "maximum": 1}]
    odd += [{"minLength": 5000, "minItems": 5000}, {"maxLength": 1999, "maxItems": 2000}]
    odd += [{"minLength": 2, "maxLength": 1, "minItems": 2, "maxItems": 1}]
    odd += [{"type": "array", "items": one} for one in odd]
    wide = tool("wide", **{f"p{n}": {"type": "boolean"} for n in range(1024)})
    tools = [tool("odd", **{f"p{n}": one for n, one in enumerate(odd)}), wide]
    tools += [tool("ordered", **{f"p{n}": {"type": "boolean"} for n in range(200)})]
    assert Follower(vocabulary, reply_grammar(prepare(name, tools=tools).shape)).forbidden().size


def test_writing_a_grammar_is_given_up_at_its_time_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_GBNF_SECONDS", -1)
    with pytest.raises(RequestError, match="schemas"):
        for_json({"type": "object"})
