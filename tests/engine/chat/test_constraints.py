import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.chat import Constraints, json_grammar
from engine.models.templates import limits
from engine.protocol.errors import RequestError
from tests.engine.chat.support import (
    GEMMA,
    GPT_OSS,
    QWEN_2,
    QWEN_3,
    QWEN_3_5,
    QWEN_CODER,
    calling,
    chat_for,
    prepare,
    read,
    tool,
    vocabulary,
    written_by_template,
)

BYTES = vocabulary("text")
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
WANTS_FLAG = {"response_format": {"type": "json_schema", "json_schema": {"schema": FLAG}}}


def test_a_request_that_forces_nothing_has_no_grammar():
    assert prepare(QWEN_3, tools=[tool("f")], response_format={"type": "text"}).grammar is None


@pytest.mark.parametrize(
    "body",
    [
        WANTS_FLAG,
        {"json_schema": FLAG},
        {"response_format": {"type": "json_object", "schema": FLAG}},
    ],
)
def test_each_spelling_of_a_schema_holds_a_model_that_knows_nothing(body):
    for seed in range(5):
        answer = json.loads(BYTES.babble(prepare(QWEN_2, **body).grammar, seed))
        assert answer in ({"ok": True}, {"ok": False})


def test_json_mode_allows_any_object_and_nothing_else():
    grammar = prepare(QWEN_2, response_format={"type": "json_object"}).grammar
    assert BYTES.accepts(grammar, json.dumps({"a": [1, {"b": "é"}]}, indent=2, ensure_ascii=False))
    assert not BYTES.accepts(grammar, "[1]")
    assert not BYTES.accepts(grammar, "{\n\n}")


@pytest.mark.parametrize(
    ("schema", "allows_more"),
    [
        (FLAG, False),
        (FLAG | {"additionalProperties": True}, True),
        (FLAG | {"required": ["ok", "more"]}, True),
        ({"allOf": [FLAG, {"properties": {"more": {"type": "integer"}}}]}, True),
        (FLAG | {"anyOf": [{"properties": {"more": {}}, "required": ["more"]}]}, True),
        ({"$ref": "#/$defs/flag", "$defs": {"flag": FLAG}}, False),
    ],
)
def test_an_object_has_only_its_listed_keys_unless_the_schema_needs_more(schema, allows_more):
    assert BYTES.accepts(json_grammar(schema), '{"ok": true, "more": 1}') == allows_more


@pytest.mark.parametrize(
    ("schema", "meant"), [({"properties": {"a": {}}}, "{}"), ({"items": {}}, "[]")]
)
def test_a_schema_with_no_type_has_the_one_that_its_keywords_imply(schema, meant):
    assert BYTES.accepts(json_grammar(schema), meant)
    assert not BYTES.accepts(json_grammar(schema), "true")


def test_keywords_that_no_grammar_can_express_are_passed_over():
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "string", "format": "path"}}
    assert BYTES.accepts(json_grammar(schema), '["a"]')


@pytest.mark.parametrize("markers", ["text", "control", "user"])
@pytest.mark.parametrize(
    ("name", "thought"),
    [
        (QWEN_3, "<think>\nHmm {\n</think>\n\n"),
        (QWEN_3_5, "Hmm {\n</think>\n\n"),
        (GEMMA, "<|channel>thought\nHmm {<channel|>"),
        (
            GPT_OSS,
            "<|channel|>analysis<|message|>Hmm {<|end|><|start|>assistant"
            "<|channel|>final<|message|>",
        ),
    ],
)
def test_the_schema_holds_from_the_end_of_thinking(name, thought, markers):
    turn, accepts = prepare(chat_for(name, markers), **WANTS_FLAG), vocabulary(markers).accepts
    assert accepts(turn.grammar, thought + '{"ok": true}')
    assert not accepts(turn.grammar, thought + "Yes.")
    assert not accepts(turn.grammar, thought)
    assert read(turn, thought + '{"ok": true}') == ("Hmm {", '{"ok": true}', [])


def test_with_tools_and_a_schema_the_model_may_call_or_answer():
    grammar = prepare(QWEN_2, tools=[tool("f")], **WANTS_FLAG).grammar
    assert BYTES.accepts(grammar, '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>')
    assert BYTES.accepts(grammar, '{"ok": true}')
    assert not BYTES.accepts(grammar, "Yes.")


def test_a_recursive_schema_works_where_it_must_be_translated():
    tree = tool("f", ["tree"], tree={"$ref": "#/$defs/tree"}, loop={"$ref": "#/$defs/loop"})
    tree["function"]["parameters"]["$defs"] = {
        "tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}},
        "loop": {"$ref": "#/$defs/loop"},
    }
    grammar = prepare(GEMMA, tools=[tree], tool_choice="required").grammar
    assert BYTES.accepts(grammar, "<|tool_call>call:f{loop:{a:[1]},tree:[[],[[]]]}<tool_call|>")
    assert not BYTES.accepts(grammar, "<|tool_call>call:f{tree:[[1]]}<tool_call|>")


def test_control_tokens_cannot_appear_inside_a_string():
    control = vocabulary("control")
    assert not control.accepts(json_grammar({"type": "string"}), '"<think>"')
    assert vocabulary("user").accepts(json_grammar({"type": "string"}), '"<think>"')


def test_a_complete_reply_can_only_end_and_a_copy_goes_its_own_way():
    pieces = [bytes([byte]) for byte in range(128)] + [b"</s>", b"<eot>"]
    start = Constraints(lambda: pieces, [128], [128, 129], list).compile(json_grammar({"const": 7}))
    finished = start.copy()
    finished.accept(ord("7"))
    for constraint, allowed in [(start, [ord("7")]), (finished, [128, 129])]:
        logits = np.arange(len(pieces), dtype=np.float32)
        constraint.mask(logits)
        assert logits[logits > -np.inf].tolist() == allowed


def test_a_tokenizer_that_adds_a_leading_space_does_not_put_it_in_the_reply():
    spaced = Constraints(lambda: BYTES.pieces, [], [BYTES.END], lambda text: list(b" " + text))
    constraint = spaced.compile(json_grammar({"const": "forced"}))
    assert np.flatnonzero(BYTES.allowed(constraint)).tolist() == [ord('"')]


def test_the_vocabulary_is_read_once_and_only_when_needed():
    reads = []
    constraints = Constraints(lambda: reads.append(1) or BYTES.pieces, [], [BYTES.END], list)
    assert reads == []
    constraints.compile(json_grammar({}))
    constraints.compile(json_grammar(FLAG))
    assert reads == [1]


def test_a_reply_that_left_its_grammar_is_an_error():
    constraint = BYTES.constraints.compile(json_grammar(FLAG))
    constraint.accept(ord("x"))
    with pytest.raises(RequestError):
        BYTES.allowed(constraint)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "strnig"},
        {"$ref": "#/absent"},
        {"type": "string", "pattern": "("},
        {"type": "string", "minLength": 2, "maxLength": 1},
        {"allOf": [{"anyOf": [{"required": [f"{n}{c}"]} for c in "abcd"]} for n in range(40)]},
        {"title": "a" * limits.MAX_SCHEMA_BYTES},
    ],
)
def test_a_bad_or_explosive_schema_is_refused(schema):
    with pytest.raises(RequestError) as raised:
        BYTES.constraints.compile(json_grammar(schema))
    assert raised.value.status == 400


@pytest.mark.parametrize("name", [QWEN_CODER, GEMMA])
def test_bounds_that_mean_no_bound_are_not_an_error(name):
    unbounded = {"maxLength": 2**53 - 1, "maxItems": 2**53 - 1}
    tools = [tool("f", a={"type": "string"} | unbounded, b={"type": "array"} | unbounded)]
    assert BYTES.constraints.compile(prepare(name, tools=tools, tool_choice="required").grammar)


@pytest.mark.parametrize("name", [QWEN_2, QWEN_CODER, GEMMA])
def test_an_object_may_have_as_many_optional_properties_as_the_limit_says(name):
    flags = {f"p{n:04}": {"type": "boolean"} for n in range(limits.MAX_SCHEMA_PROPERTIES)}
    turn = prepare(name, tools=[tool("f", **flags)], tool_choice="required")
    call = calling(("f", {"p0003": True, "p1023": False}))
    assert BYTES.accepts(turn.grammar, written_by_template(name, call, [tool("f", **flags)]))


KEYWORDS = "type properties required items enum const anyOf allOf $ref $defs maxLength minItems a"
junk = st.recursive(
    st.sampled_from(
        [None, True, -1, 2, 0.5, "", "a", "#", "#/$defs/a", "string", "object", "\x7f\n"]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=4)
    ),
    max_leaves=10,
)


@settings(max_examples=150)
@given(junk)
def test_junk_in_a_schema_is_at_worst_a_request_error(part):
    for name in (QWEN_2, QWEN_CODER, GEMMA):
        for tools in ([tool("f", a=part)], [{"function": {"name": "f", "parameters": part}}]):
            with suppress(RequestError):
                turn = prepare(name, tools=tools, tool_choice="required")
                assert read(
                    turn, [written_by_template(name, calling(("f", {"a": "1"})), [tool("f")])]
                )[2]
                BYTES.constraints.compile(turn.grammar)


def test_a_grammar_may_reach_the_size_limit_but_not_pass_it():
    grammar = 'start: "a"'.ljust(limits.MAX_GRAMMAR_CHARS)
    assert BYTES.accepts(grammar, "a")
    with pytest.raises(RequestError, match="grammar of more than"):
        BYTES.constraints.compile(grammar + " ")


def test_a_grammar_is_given_up_as_soon_as_it_is_too_large():
    lists = {
        f"p{n}": {"type": "array", "items": {"$ref": "#/$defs/big"}, "minItems": n}
        for n in range(20)
    }
    wide = tool("f", **lists)
    wide["function"]["parameters"]["$defs"] = {"big": {"title": "a" * 200_000}}
    with pytest.raises(RequestError, match="grammar of more than"):
        assert prepare(QWEN_CODER, tools=[wide], tool_choice="required").grammar
