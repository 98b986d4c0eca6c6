"""Embeddings from the engine, against those of llama-server on the same file."""

import base64

import numpy as np
import pytest
from gguf import PoolingType

from engine.protocol.embeddings import MAX_TEXTS
from engine.server.embeddings import TEXTS_PER_BATCH
from tests.support import tiny_bert, tiny_models
from tests.support.servers import chat, gateway, llama_server, post, text, user

EMBEDDINGS = "/v1/embeddings"
LONGEST = tiny_bert.CONTEXT - tiny_bert.ADDED_TOKENS
TEXTS = ["Hello there", "b", text(1, 200)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """An encoder that averages its tokens, and a decoder that takes its last one."""
    folder = tmp_path_factory.mktemp("embedders")
    bert, decoder = folder / "bert.gguf", folder / "decoder.gguf"
    tiny_bert.write(bert)
    tiny_models.write("full", decoder, metadata={"llama.pooling_type": PoolingType.LAST})
    return {"bert": bert, "decoder": decoder}


@pytest.fixture(scope="module")
def ours(files, models):
    paths = [files["bert"], files["decoder"], models["full"]]
    with gateway(*(word for path in paths for word in ("--model", path)), "--ctx", 1024) as server:
        yield server


def ask(server, texts, path=EMBEDDINGS, **fields):
    return post(server, path, {"model": "bert", "input": texts} | fields)


def embed(server, texts, **fields):
    response = ask(server, texts, **fields)
    assert response.status_code == 200, response.text
    rows = response.json()["data"]
    assert [row["index"] for row in rows] == list(range(len(rows)))
    return np.array([row["embedding"] for row in rows])


def are_close(first, second):
    return np.shape(first) == np.shape(second) and np.allclose(first, second, atol=2e-3)


@pytest.mark.parametrize("model", ["bert", "decoder"])
def test_vectors_and_usage_equal_those_of_llama_server(ours, files, model):
    texts = [*TEXTS, [7, 8, 9], "a [SEP] b <|im_end|>"]
    with llama_server(files[model], "--embeddings", "--ctx-size", 1024) as theirs:
        expected, usage = embed(theirs, texts), ask(theirs, texts).json()["usage"]

    assert are_close(embed(ours, texts, model=model), expected)
    assert ask(ours, texts, model=model).json()["usage"] == usage
    assert not are_close(expected[0], expected[1])


@pytest.mark.parametrize("model", ["bert", "decoder"])
def test_a_text_gets_the_same_vector_alone_and_in_any_batch(ours, model):
    texts = [f"a{text(n, 3 if n < 90 else 150)}" for n in range(TEXTS_PER_BATCH + 40)]
    together = embed(ours, texts, model=model)

    for n in (0, TEXTS_PER_BATCH - 1, TEXTS_PER_BATCH, len(texts) - 1):
        assert are_close(embed(ours, texts[n], model=model), together[n : n + 1])


def test_base64_holds_the_same_floats(ours):
    encoded = embed(ours, TEXTS, encoding_format="base64")
    decoded = [np.frombuffer(base64.b64decode(row), "<f4") for row in encoded]
    assert are_close(decoded, embed(ours, TEXTS))


def test_fewer_dimensions_are_the_first_ones_at_unit_length(ours):
    first = embed(ours, TEXTS, dimensions=tiny_bert.WIDTH)[:, :8]
    expected = first / np.linalg.norm(first, axis=1, keepdims=True)
    assert are_close(embed(ours, TEXTS, dimensions=8), expected)


def test_too_long_a_text_is_refused_unless_it_may_be_cut(ours):
    fitting = embed(ours, "a" * LONGEST)
    error = ask(ours, ["b", "a" * (LONGEST + 1)]).json()["error"]

    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert are_close(embed(ours, "a" * (LONGEST + 50), truncation="auto"), fitting)


def test_a_huge_text_is_cut_or_refused_without_being_read_to_its_end(ours):
    huge = "a " * 2**21
    cut = embed(ours, huge, truncation="auto")
    # Only an estimate from the start would take the blank half for tokens.
    error = ask(ours, huge + " " * len(huge)).json()["error"]

    assert are_close(cut, embed(ours, "a " * LONGEST))
    assert error["n_prompt_tokens"] > len(huge) * 0.9


def test_a_request_may_reach_the_limit_on_texts_but_not_pass_it(ours):
    assert len(embed(ours, ["a"] * MAX_TEXTS)) == MAX_TEXTS
    assert str(MAX_TEXTS) in ask(ours, ["a"] * (MAX_TEXTS + 1)).json()["error"]["message"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("input", None),
        ("input", []),
        ("input", [[]]),
        ("input", 5),
        ("input", [None]),
        ("input", [len(tiny_bert.TOKENS)]),
        ("dimensions", 0),
        ("dimensions", tiny_bert.WIDTH + 1),
        ("encoding_format", "int8"),
    ],
)
def test_bad_input_is_a_400_that_names_the_field(ours, field, value):
    response = ask(ours, "a", **{field: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_the_ollama_and_native_routes_give_the_same_vectors(ours):
    expected = embed(ours, TEXTS)
    older = post(ours, "/api/embeddings", {"model": "bert", "prompt": TEXTS[0]})
    native = post(ours, "/embedding", {"model": "bert", "content": TEXTS})

    assert are_close(ask(ours, TEXTS, "/api/embed").json()["embeddings"], expected)
    assert are_close(older.json()["embedding"], expected[0])
    assert are_close([row["embedding"][0] for row in native.json()], expected)


def test_ollama_cuts_a_long_text_unless_told_not_to(ours):
    assert ask(ours, "a" * 999, "/api/embed").json()["prompt_eval_count"] == tiny_bert.CONTEXT
    assert ask(ours, "a" * 999, "/api/embed", truncate=False).status_code == 400


def test_an_embedding_model_is_never_picked_for_chat_and_refuses_it(ours):
    refused = post(ours, "/v1/chat/completions", {"model": "bert", "messages": [user("Hi")]})

    assert chat(ours, [user("Hi")]).body["model"] == "full"
    assert refused.status_code == 400 and "bert" in refused.json()["error"]["message"]
