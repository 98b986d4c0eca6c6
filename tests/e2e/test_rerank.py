"""Reranking through the gateway, against llama-server on the same file."""

import numpy as np
import pytest

from engine.models.resolve import resolve
from engine.protocol.embeddings import MAX_TEXTS, RERANK_PATHS
from tests.support import tiny_bert, tiny_reranker
from tests.support.servers import (
    eventually,
    gateway,
    llama_server,
    post,
    records,
    text,
    through,
    user,
)

RERANK = "/v1/rerank"
DOCUMENTS = ["a cat sat", "", "dogs bark at night", text(1, 200), "b {query}"]
ROOM = tiny_bert.CONTEXT - 4  # beside [CLS], two [SEP] and a query of one letter
BERLIN = "How many people live in Berlin?"
PASSAGES = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.",
    "Paris is the capital and largest city of France.",
]
# From Transformers and Sentence Transformers, on the repos' own weights.
PYTORCH_SCORES = [-4.32, 8.61, -10.96]
PYTORCH_SIMILARITIES = [0.539, 0.738, 0.215]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The encoder has no pooling key, so only its head shows what it is."""
    folder = tmp_path_factory.mktemp("rerankers")
    tiny_bert.write(folder / "encoder.gguf", pooling=None, has_head=True)
    tiny_reranker.write(folder / "decoder.gguf")
    return {name: folder / f"{name}.gguf" for name in ("encoder", "decoder")}


@pytest.fixture(scope="module")
def ours(files):
    with gateway("--model", files["encoder"], "--model", files["decoder"]) as server:
        yield server


@pytest.fixture(scope="module")
def theirs(files):
    flags = ("--reranking", "-c", 1024, "-np", 1, "-ub", 1024)
    with (
        llama_server(files["encoder"], *flags) as encoder,
        llama_server(files["decoder"], *flags) as decoder,
    ):
        yield {"encoder": encoder, "decoder": decoder}


def ask(server, documents, path=RERANK, **fields):
    return post(server, path, {"model": "encoder", "query": "q", "documents": documents} | fields)


def scores(server, documents, **fields):
    response = ask(server, documents, **fields)
    assert response.status_code == 200, response.text
    ranks = sorted(response.json()["results"], key=lambda rank: rank["index"])
    return [rank["relevance_score"] for rank in ranks]


def about(value):
    """The same JSON, but for rounding."""
    if isinstance(value, dict):
        return {key: about(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(about, value)]
    return pytest.approx(value, abs=3e-3) if isinstance(value, float) else value


@pytest.mark.parametrize("model", ["encoder", "decoder"])
@pytest.mark.parametrize(
    "fields",
    [
        {"documents": DOCUMENTS},
        {"documents": DOCUMENTS, "top_n": 2},
        {"documents": DOCUMENTS, "top_n": 0},
        {"texts": DOCUMENTS},
        {"texts": DOCUMENTS, "top_n": 99, "return_text": True},
    ],
    ids=lambda fields: " ".join(fields),
)
def test_each_shape_gets_the_answer_of_llama_server(ours, theirs, model, fields):
    body = {"model": model, "query": "who sat"} | fields
    expected = post(theirs[model], RERANK, body).json()
    for path in RERANK_PATHS:
        assert post(ours, path, body).json() == about(expected)


def test_a_pair_longer_than_a_batch_gets_the_score_of_llama_server(ours, theirs):
    documents = [text(2, 700), "a", text(3, 700)]
    expected = scores(theirs["decoder"], documents)
    assert scores(ours, documents, model="decoder") == about(expected)
    assert abs(expected[0] - expected[2]) > 0.01


def test_a_text_may_be_an_object(ours):
    objects = [{"text": "a cat"}, {"text": ["a ", "dog"]}]
    assert scores(ours, objects, query={"text": "q"}) == scores(ours, ["a cat", "a dog"])


@pytest.mark.parametrize(("model", "token"), [("encoder", "[SEP]"), ("decoder", "<|im_end|>")])
def test_a_special_token_in_a_query_or_a_document_stays_text(ours, model, token):
    def count(word):
        return ask(ours, [word], model=model, query=word).json()["usage"]["prompt_tokens"]

    assert count(token) == count(token.replace("E", "X").replace("e", "x"))


def test_too_long_a_pair_is_refused_by_its_number_unless_it_may_be_cut(ours):
    long = ["b", "a" * (ROOM + 1)]
    error = ask(ours, long).json()["error"]
    fitting = scores(ours, ["b", "a" * ROOM])
    tei = post(ours, RERANK, {"model": "encoder", "query": "q", "texts": long, "truncate": True})

    assert (error["code"], error["param"]) == ("context_length_exceeded", "documents.1")
    assert "257 tokens" in error["message"] and "most 256" in error["message"]
    assert scores(ours, long, truncation="auto") == fitting
    assert sorted(rank["score"] for rank in tei.json()) == sorted(fitting)


def test_a_cut_keeps_the_end_of_the_template(ours):
    room = tiny_reranker.CONTEXT - ask(ours, [""], model="decoder").json()["usage"]["prompt_tokens"]
    document = text(4, 3 * 2**20)
    cut = scores(ours, [document], model="decoder", truncation="auto")
    assert cut == scores(ours, [document[:room]], model="decoder")


def test_a_request_may_reach_the_limit_on_documents_but_not_pass_it(ours):
    assert len(scores(ours, [""] * MAX_TEXTS)) == MAX_TEXTS
    assert str(MAX_TEXTS) in ask(ours, [""] * (MAX_TEXTS + 1)).json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"query": None}, "query"),
        ({"query": 5}, "query"),
        ({"query": "a" * (ROOM + 2), "truncation": "auto"}, "query"),
        ({"documents": None}, "documents"),
        ({"documents": []}, "documents"),
        ({"documents": "a"}, "documents"),
        ({"documents": ["a", 5]}, "documents.1"),
        ({"documents": [{"text": [5]}]}, "documents.0"),
        ({"documents": [{"text": "a", "image": "aGk="}]}, "documents.0"),
        ({"documents": ["a " * 2**21]}, "documents.0"),
        ({"top_n": -1}, "top_n"),
        ({"texts": ["a"], "return_text": 5}, "return_text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_a_400_that_names_the_field(ours, fields, param):
    response = ask(ours, **{"documents": ["a"]} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/embeddings"])
def test_a_reranker_says_what_it_is_to_any_other_request(ours, path):
    body = {"model": "decoder", "messages": [user("Hi")], "prompt": "Hi", "input": "Hi"}
    response = post(ours, path, body)
    assert response.status_code == 400
    assert "decoder is a reranker" in response.json()["error"]["message"]


def test_a_chat_model_refuses_to_rerank(served):
    response = ask(served, ["a"])
    assert response.status_code == 400
    assert "full cannot serve /v1/rerank" in response.json()["error"]["message"]


def test_an_upstream_answers_through_the_gateway_as_it_does_directly(files, theirs):
    unpooled = ("--embeddings", "--pooling", "none", "--alias", "unpooled")
    with (
        llama_server(files["encoder"], *unpooled) as embedder,
        gateway(*through(theirs["encoder"], embedder)) as server,
    ):
        for shape in ({"documents": DOCUMENTS}, {"texts": DOCUMENTS, "return_text": True}):
            body = {"model": "encoder", "query": "q"} | shape
            expected = post(theirs["encoder"], RERANK, body).json()
            answer = post(server, "/rerank", body).json()
            if "documents" in shape:
                answer["model"] = "encoder"
            assert answer == about(expected)
        assert ask(server, ["a" * 2000]).status_code == 400

        body = {"model": "unpooled", "content": ["ab", "c"]}
        expected = post(embedder, "/embedding", body).json()
        assert post(server, "/embedding", body).json() == about(expected)
        assert post(server, "/v1/embeddings", body).status_code == 400


def test_a_request_that_names_no_model_finds_the_reranker_and_is_logged_and_charged(
    models, theirs, config
):
    keys = config('[[keys]]\nname = "a"\nkey = "a-long-enough-secret"\ntokens_per_minute = 50')
    body = {"query": "q", "texts": ["a" * 96, "b" * 96]}
    with (
        llama_server(models["full"], "--embeddings", "--pooling", "last") as embedder,
        gateway(*through(embedder, theirs["encoder"]), "--default-model", "full", *keys) as server,
    ):
        statuses = [post(server, RERANK, body, "a-long-enough-secret").status_code for _ in "12"]
        first = eventually(lambda: records(server))[0]
    assert statuses == [200, 429]
    assert (first["model"], first["computed_tokens"]) == ("encoder", 200)


def test_the_real_minilm_models_agree_with_llama_server_and_with_pytorch(tmp_path):
    embedder = resolve("sentence-transformers/all-MiniLM-L6-v2", tmp_path)
    reranker = resolve("cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path)

    def embed(server):
        body = {"model": embedder.stem, "input": [BERLIN, *PASSAGES]}
        rows = post(server, "/v1/embeddings", body).json()["data"]
        return np.array([row["embedding"] for row in rows])

    def rerank(server):
        return scores(server, PASSAGES, model=reranker.stem, query=BERLIN)

    with gateway("--model", embedder, "--model", reranker) as server:
        vectors, ranked = embed(server), rerank(server)
    with llama_server(embedder, "--embeddings") as server:
        assert (vectors * embed(server)).sum(axis=1).min() > 0.999
    with llama_server(reranker, "--reranking") as server:
        assert ranked == pytest.approx(rerank(server), abs=0.15)
    assert vectors[1:] @ vectors[0] == pytest.approx(PYTORCH_SIMILARITIES, abs=0.01)
    assert ranked == pytest.approx(PYTORCH_SCORES, abs=0.2)
