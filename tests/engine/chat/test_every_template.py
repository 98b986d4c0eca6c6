"""Every template of llama.cpp's that writes tool calls, against what was derived from it."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.chat.grammar import call_grammar
from engine.chat.watching import CallWatch
from engine.models.templates.reply import Start
from engine.models.templates.scanner import words
from tests.engine.chat.support import (
    EOS,
    QUESTION,
    calling,
    chat_for,
    cut,
    decoded,
    prepare,
    read,
    shared_start,
    template_path,
    tool,
    vocabulary,
)

# Speech and translation, and templates that never write a call or fail on any.
WITHOUT_CALLS = re.compile(
    "tts|ASR|translate|gemma-2|Phi-3.5|rwkv|SmolLM3|LFM2-8B|LFM2.5-Instruct|granite-3.3"
)
NAMES = sorted(
    file.stem
    for file in template_path("any").parent.glob("*.jinja")
    if not WITHOUT_CALLS.search(file.stem)
)
# The tokens at which these models stop, or with which their templates begin the next message.
TURN_END = re.compile(
    r"<\|(im_end|eot_id|eom_id|eot|call|calls|return|end_of_text|role_end|ifm\|im_end|end_of_msg"
    r"|END_OF_TURN_TOKEN|START_OF_TURN_TOKEN|content_model_end_sampling)\|>|<\|tool_response>"
    r"|<｜(end▁of▁sentence|hy_eos:opensource)｜>|<end_of_sentence>|\[e~\[|<SPECIAL_12>|<sep>"
    r"|</assistant>|<seed:eos>|<\|message_sep\|>\s*$|<turn\|>"
)
ONE_CALL_AT_A_TIME = re.compile("Llama-3.[123]-(8B-I|3B|70B)|gpt-oss|GigaChat")
THINKS = [
    name
    for name in NAMES
    if re.search(
        "Apertus|1.6|Bielik|Seed|Cohere2|r7b|GLM|IFM|Thinking|K3|LFM2.5|LFM3|M2|M3|Nemotron-3"
        "|Qwen3[-.][05]|Reka|Spark|StepFun|V3.2|V4|gemma-4|ling-|llm-jp|Ministral|muse|gpt-oss"
        "|MiniCPM|Laguna|Hy3|Inkling|Solar",
        name,
    )
]
EDIT = tool(
    "edit",
    ["body"],
    body={"type": "string", "description": "Text"},
    count={"type": "integer", "description": "How many"},
    force={"type": "boolean", "description": "Whether"},
    lines={"type": "array", "items": {"type": "string"}, "description": "Which"},
    mode={"type": "string", "enum": ["a", "a b"], "description": "How"},
    span={"type": "object", "properties": {"start": {"type": "integer"}}, "description": "Where"},
)
TOOLS = [EDIT, tool("edit.undo")]
BYTES = vocabulary("text")


def written(name, message, **body):
    """What a model writes for `message` after its prompt, going by how the template records it."""
    body = {"tools": TOOLS} | body
    turn = prepare(name, **body)
    whole = prepare(name, messages=[QUESTION, message], add_generation_prompt=False, **body).prompt
    asked, text = (one.rpartition(QUESTION["content"])[2] for one in (turn.prompt, whole))
    text = text.removeprefix(re.sub(r"<[^<>]*$", "", shared_start([asked, text])))
    if "r-plus" in name:  # whose prompt has a last instruction that its history lacks
        text = text.partition("<|CHATBOT_TOKEN|>")[2]
    if (thinking := turn.shape.thinking) and (closing := thinking.closing.strip()):
        is_closed = closing in text
        if turn.shape.start is Start.THINKING and not is_closed:
            text = closing + text
        elif turn.shape.start is Start.ANSWERING and is_closed:
            text = text.partition(closing)[2]
    return turn, TURN_END.split(text)[0]


def values(name):
    """Texts with the format's own markers in them, though not in an order that ends a call."""
    spec = chat_for(name).template.tool_format
    markers = [
        w for text in (spec.call, *spec.arguments.markers()) for w in words(text) if "$" not in w
    ]
    markers = [marker for marker in markers if not TURN_END.search(marker)] * (
        "<|channel|>" not in spec.call
    )
    plain = [*"a1 \n\"'\\{}[]<>,:)é😀", "true", "</"]
    piece = st.sampled_from(plain) | st.sampled_from(markers or plain).map("{}~".format)
    return st.lists(piece, max_size=6).map("".join)


def calls_for(name):
    edits = st.fixed_dictionaries(
        {"body": values(name)},
        optional={
            "count": st.integers(-99, 99),
            "force": st.booleans(),
            "lines": st.lists(st.text("ab 1", min_size=1), min_size=1, max_size=2),
            "mode": st.sampled_from(["a", "a b"]),
            "span": st.builds(dict, start=st.integers(0, 9)),
        },
    ).map(lambda arguments: dict(sorted(arguments.items())))
    one = st.tuples(st.just("edit"), edits) | st.just(("edit.undo", {}))
    most = 2 if "Distill-Llama" in name else 3  # which ends its turn after every call but the first
    return st.lists(one, min_size=1, max_size=1 if ONE_CALL_AT_A_TIME.search(name) else most)


def watch_for(turn):
    spec = turn.shape.calls
    call = BYTES.constraints.compile(call_grammar(turn.shape, spec, turn.tokens))
    return CallWatch(turn.shape, spec, call, BYTES.tokens)


def first_refusal(turn, text):
    """The text up to the first byte that a reply on `auto` may not write."""
    watch, thinking = watch_for(turn), turn.shape.thinking
    is_thinking = (
        thinking and thinking.closing.strip() in text and turn.shape.start is not Start.ANSWERING
    )
    answer = text.partition(thinking.closing.strip())[2] if is_thinking else text
    for at, character in enumerate(answer):
        for byte in character.encode():
            if not BYTES.allowed(watch)[byte]:
                return answer[: at + 1]
            watch.accept(byte)
        watch.read(character)
    return None if BYTES.allowed(watch)[BYTES.END] else answer + EOS


def test_the_list_is_complete():
    assert len(NAMES) == 69 and len(THINKS) == 40


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=8)
@given(data=st.data())
def test_a_rendered_reply_parses_back_however_it_is_cut(name, data):
    calls = data.draw(calls_for(name))
    thought = data.draw(st.sampled_from(["", "First <this>,\nthen that."])) * (name in THINKS)
    turn, text = written(
        name, calling(*calls, content="", reasoning_content=thought), reasoning_effort="high"
    )
    for pieces in ([text], cut(text, data.draw(st.lists(st.integers(0, 999), max_size=12)))):
        reasoning, content, found = read(turn, pieces)
        assert (reasoning, content, decoded(found)) == (thought, "", calls), text


@pytest.mark.parametrize("name", NAMES)
def test_an_answer_comes_without_its_markers(name):
    thought = "So." * (name in THINKS and not re.search("gemma|r7b|Thinking$", name))
    message = {"role": "assistant", "content": "It is >>> 4.", "reasoning_content": thought}
    turn, text = written(name, message, reasoning_effort="high")
    reasoning, content, calls = read(turn, text)
    assert (reasoning, content.strip(), calls) == (thought, "It is >>> 4.", [])
    assert first_refusal(turn, text) is None


@pytest.mark.parametrize("name", NAMES)
def test_on_auto_each_call_is_held_to_its_schema_from_its_opening(name):
    def refusal(*calls):
        calls = calls[-1:] if ONE_CALL_AT_A_TIME.search(name) else calls
        return first_refusal(*written(name, calling(*calls, content="")))

    good = ("edit", {"body": "a\n</parameter> b", "count": 1, "mode": "a b"})
    assert refusal(("edit.undo", {}), good) is None
    assert refusal(good, ("edit", {"body": "x", "mode": "kelvin"})).endswith("k")
    assert "7" not in refusal(("edit", {"count": 777}))[-3:]


@pytest.mark.parametrize("name", NAMES)
def test_forced_calls_may_be_written_as_the_template_writes_them(name):
    calls = [("edit.undo", {}), ("edit", {"body": "a </parameter> b", "count": 1, "mode": "a"})]
    calls = calls[-1:] if ONE_CALL_AT_A_TIME.search(name) else calls
    turn, text = written(name, calling(*calls, content=""), tool_choice="required")
    constraint, allowed = BYTES.constraints.compile(turn.grammar), b""
    for byte in text.encode():  # the grammar may end the turn a few markers early
        if not BYTES.allowed(constraint)[byte]:
            break
        constraint.accept(byte)
        allowed += bytes([byte])
    assert BYTES.allowed(constraint)[BYTES.END], allowed
    assert decoded(read(turn, [allowed.decode()])[2]) == calls


@pytest.mark.parametrize("name", NAMES)
def test_a_model_that_knows_nothing_makes_a_valid_call_when_it_must(name):
    word = {"type": "string", "minLength": 1, "maxLength": 3, "description": "Short"}
    sizes = {
        "type": "array",
        "items": {"type": "boolean"},
        "minItems": 1,
        "maxItems": 2,
        "description": "",
    }
    pick = tool("pick", ["word", "sizes"], word=word, sizes=sizes)
    turn = prepare(name, tools=[pick], tool_choice="required", parallel_tool_calls=False)
    _, example = written(
        name, calling(("pick", {"word": "x", "sizes": [True]}), content=""), tools=[pick]
    )
    opening = example.partition("pick")[0].lstrip("\n") + "pick"
    text = BYTES.babble(turn.grammar, 0, opening.encode())
    [(called, arguments)] = read(turn, text)[2]
    assert called == "pick"
    jsonschema.validate(json.loads(arguments), pick["function"]["parameters"])
