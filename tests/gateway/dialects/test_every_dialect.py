import copy
from contextlib import suppress

import orjson
import pytest
from aiohttp.test_utils import make_mocked_request
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.protocol.errors import RequestError
from gateway.dialects import dialect_of
from gateway.dialects.ollama.embed import Embed, Embeddings
from gateway.dialects.ollama.generate import Generate
from tests.gateway.dialects.conversations import BY_DIALECT, OPENAI
from tests.gateway.dialects.support import (
    BUSY_CHUNKS,
    BUSY_WHOLE,
    TIMINGS,
    WEATHER,
    called,
    chunks,
    on_the_wire,
    parsed,
    streamed,
)

RAW = {"prompt": "a", "raw": True, "format": "json", "options": {"seed": 1}, "logprobs": True}
NATIVE_REPLY = {"content": "b", "stop": True, "stop_type": "limit", "timings": TIMINGS}
VECTORS = {"data": [{"index": 0, "embedding": [0.6, 0.8]}], "usage": {"prompt_tokens": 2}}
EXCHANGES = {
    **{kind.__name__: (kind, body, BUSY_WHOLE) for kind, body in BY_DIALECT.items()},
    "Generate": (Generate, {"prompt": "a", "system": "b", "images": ["AA=="]}, BUSY_WHOLE),
    "raw": (Generate, RAW, NATIVE_REPLY),
    "Embed": (Embed, {"input": ["a"], "dimensions": 2, "truncate": False}, VECTORS),
    "Embeddings": (Embeddings, {"prompt": "a"}, VECTORS),
}
each_chat_dialect = pytest.mark.parametrize("dialect", BY_DIALECT)
each_exchange = pytest.mark.parametrize("exchange", EXCHANGES.values(), ids=EXCHANGES)

WORDS = [
    "type",
    "text",
    "role",
    "content",
    "name",
    "function",
    "tool",
    "custom",
    "namespace",
    "image",
]
words = st.sampled_from(WORDS) | st.text(max_size=4)
numbers = st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=5,
)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def damaged(draw, original):
    """A copy in which a few values, at any depth, are removed or replaced."""
    result = on_the_wire(original)
    for _ in range(draw(st.integers(1, 3))):
        if found := [*places(result)]:
            parent, key = found[draw(st.integers(0, len(found) - 1))]
            if draw(st.booleans()):
                parent[key] = draw(values)
            else:
                del parent[key]
    return result


@each_chat_dialect
def test_a_conversation_becomes_the_same_bytes_as_in_openai_chat(dialect):
    body = dialect(BY_DIALECT[dialect]).call().body
    for field in ("messages", "tools"):
        assert orjson.dumps(body[field]) == orjson.dumps(OPENAI[field])


@each_chat_dialect
def test_the_model_limit_effort_and_schema_reach_the_call(dialect):
    body = dialect(BY_DIALECT[dialect]).call().body
    assert (body["model"], body["max_tokens"], body["reasoning_effort"]) == ("tiny", 9, "low")
    assert body["response_format"]["json_schema"]["schema"] == WEATHER


@each_chat_dialect
def test_extensions_pass_through_and_other_fields_do_not(dialect):
    extensions = {
        "deterministic": True,
        "truncation": "auto",
        "cache_prompt": False,
        "ignore_eos": True,
        "n_keep": 4,
        "grammar": 'root ::= "a"',
        "seed": 0,
        "min_p": 0.2,
        "dry_multiplier": 0.5,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    body = dialect(BY_DIALECT[dialect] | extensions | {"n": 3, "metadata": {}}).call().body
    assert extensions.items() <= body.items()
    assert not {"n", "metadata"} & body.keys()


@each_chat_dialect
def test_translation_leaves_the_request_as_it_was(dialect):
    sent = BY_DIALECT[dialect] | {"chat_template_kwargs": {"a": 1}, "think": True}
    before = copy.deepcopy(sent)
    dialect(sent).call()
    assert sent == before


@each_chat_dialect
def test_arguments_too_deep_to_write_do_not_break_the_reply(dialect):
    deep = '{"a":' * 253 + "1" + "}" * 253
    reply = chunks(called(0, deep, "weather"))
    assert streamed(dialect(BY_DIALECT[dialect]), reply)
    assert on_the_wire(dialect(BY_DIALECT[dialect]).reply(reply[1]))


@each_exchange
@settings(max_examples=150)
@given(data=st.data())
def test_a_damaged_request_is_translated_or_refused_by_field(exchange, data):
    dialect, body, reply = exchange
    sent = data.draw(damaged(body))
    try:
        translator = dialect(sent)
        assert on_the_wire(translator.call().body)
    except RequestError as error:
        assert error.status == 400
        assert error.param.split(".")[0] in body
    else:
        assert on_the_wire(translator.reply(reply))


@each_exchange
@given(data=st.data())
def test_a_damaged_reply_is_translated_or_blamed_on_the_backend(exchange, data):
    dialect, body, reply = exchange
    try:
        assert on_the_wire(dialect(body).reply(data.draw(damaged(reply) | values)))
    except RequestError as error:
        assert error.status == 502


@each_chat_dialect
@given(stream=damaged(BUSY_CHUNKS))
def test_a_damaged_stream_stays_well_framed(dialect, stream):
    translator = dialect(BY_DIALECT[dialect])
    written = translator.start() + translator.heartbeat()
    for chunk in stream:
        if isinstance(chunk, dict):
            with suppress(RequestError):
                written += translator.events(chunk)
    last = parsed(written + translator.end())[-1]
    assert last.get("done") or last["type"] in ("message_stop", "response.completed")


@pytest.mark.parametrize(
    ("path", "headers", "expected"),
    [
        ("/api/tags", {}, "No."),
        ("/v1/messages/count_tokens", {}, {"type": "authentication_error", "message": "No."}),
        (
            "/v1/models",
            {"anthropic-version": "1"},
            {"type": "authentication_error", "message": "No."},
        ),
        ("/v1/responses", {}, RequestError("No.", status=401).body()["error"]),
    ],
)
def test_a_request_refused_unread_gets_its_own_error_shape(path, headers, expected):
    dialect = dialect_of(make_mocked_request("POST", path, headers))
    assert dialect.error_body(RequestError("No.", status=401))["error"] == expected
