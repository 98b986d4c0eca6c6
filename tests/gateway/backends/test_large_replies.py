import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.backends.large_replies import Cutter
from gateway.dialects import native, ollama
from gateway.http.responder import _pieces

TEXTS = st.sampled_from(["top_logprobs", "embedding", ',"embedding":[1', "]", "[", '"', "\\", "é"])
VALUES = st.recursive(
    TEXTS | st.integers(0, 9) | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)


def cut(data, step):
    cutter = Cutter()
    for start in range(0, len(data), step):
        cutter.feed(data[start : start + step])
    return cutter.parsed()


@given(VALUES, VALUES, st.integers(1, 60))
def test_a_reply_comes_out_as_it_went_in_wherever_it_is_split(bulk, rest, step):
    data = orjson.dumps({"a": rest, "top_logprobs": [0, bulk], "usage": {"prompt_tokens": 3}})
    reply = cut(data, step)
    assert isinstance(reply["top_logprobs"], orjson.Fragment)
    assert reply["usage"] == {"prompt_tokens": 3}
    assert b"".join(_pieces(reply)) == data


@pytest.mark.parametrize("data", [b'{"embedding":[1,2', b'{"embedding":["]}', b'{"embedding":[1]'])
def test_a_reply_that_is_cut_short_is_not_json(data):
    with pytest.raises(orjson.JSONDecodeError):
        cut(data, 5)


@pytest.mark.parametrize("dialect", [native.Embedding, ollama.DIALECTS["embed"]])
def test_unparsed_vectors_are_translated_like_parsed_ones(dialect):
    whole = {"data": [{"index": n, "embedding": [n + 0.5, 2.5]} for n in range(2)]}
    first, second = (
        orjson.dumps(dialect({"input": "a"}).reply(reply)).partition(b"total_duration")[0]
        for reply in (whole, cut(orjson.dumps(whole), 7))
    )
    assert first == second and b"[1.5,2.5]" in first
