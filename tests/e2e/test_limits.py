"""Each side of every limit on a request. Those of chats and embeddings are tested with them."""

import gzip
import json

import psutil
import pytest

from engine.protocol import options, web
from engine.protocol.settings import MAX_BODY_BYTES
from tests.support.in_process import gateway_in_process
from tests.support.servers import chat, gateway, http, post, user
from tests.support.sockets import connected

CHAT = "/v1/chat/completions"
HELLO = {"messages": [user("Hi")], "max_tokens": 1}
MIB = 2**20
SPARE_MEMORY = 1536 * MIB  # of address space, of which orjson reserves far more than it touches


@pytest.fixture(scope="module")
def capped(models):
    """A gateway under a cap on its memory."""
    with gateway("--model", models["full"], "--ctx", 2048) as server:
        chat(server, [user("Hi")])
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + SPARE_MEMORY,) * 2)
        yield server
        assert chat(server, [user("Hi")]).text
        assert server.metric("warmslot_worker_restarts_total") == 0


def refusal(response, status=400):
    assert response.status_code == status, response.text[:500]
    return response.json()["error"]


def send(server, data, encoding="plain"):
    if encoding == "gzip":
        return send_compressed(server, gzip.compress(data, 1))
    chunks = (data[start : start + MIB] for start in range(0, len(data), MIB))
    return http.post(server.url + CHAT, content=chunks if encoding == "chunked" else data)


def send_compressed(server, data):
    return http.post(server.url + CHAT, content=data, headers={"Content-Encoding": "gzip"})


@pytest.mark.parametrize("encoding", ["plain", "chunked", "gzip"])
def test_a_body_may_reach_the_size_limit_but_not_pass_it(capped, encoding):
    largest = json.dumps(HELLO).encode().ljust(MAX_BODY_BYTES)

    assert send(capped, largest, encoding).status_code == 200
    assert "64 MiB" in refusal(send(capped, largest + b" ", encoding), 413)["message"]


def test_a_body_that_declares_too_large_a_size_is_refused_before_it_is_sent(capped):
    with connected(capped) as connection:
        connection.request("POST", CHAT, headers={"Content-Length": 2**40})
        assert connection.getresponse().status == 413


def test_a_small_body_cannot_expand_past_the_memory(capped):
    bomb = gzip.compress(b" " * 16 * MIB) * (SPARE_MEMORY // (16 * MIB) + 1)
    response = send_compressed(capped, bomb)
    assert (response.status_code, response.headers["Connection"]) == (413, "close")


def test_a_body_that_is_not_compressed_as_it_says_is_a_400(capped):
    assert send_compressed(capped, json.dumps(HELLO).encode()).status_code == 400


def nested(depth):
    return b'{"messages": [{"role": "user", "content": ""}], "max_tokens": 1, "a": %s}' % (
        b"[" * (depth - 1) + b"]" * (depth - 1)
    )


def test_json_may_reach_the_depth_limit_but_not_pass_it(capped):
    assert send(capped, nested(web.MAX_JSON_DEPTH)).status_code == 200
    assert "levels deep" in refusal(send(capped, nested(web.MAX_JSON_DEPTH + 1)))["message"]
    assert "JSON" in refusal(send(capped, nested(100_000)))["message"]


def test_json_may_reach_the_limit_on_values_but_not_pass_it(capped):
    def with_list(length):
        return post(capped, CHAT, HELLO | {"a": [0] * length})

    assert with_list(web.MAX_JSON_VALUES - 20).status_code == 200
    assert "values" in refusal(with_list(web.MAX_JSON_VALUES), 413)["message"]


def test_a_body_of_tiny_values_cannot_fill_the_memory(capped):
    refusal(send(capped, b'{"messages": [%s{}]}' % (b"{}," * (MAX_BODY_BYTES // 4))), 413)


@pytest.mark.parametrize(
    ("field", "limit", "value_of"),
    [
        ("stop", options.MAX_STOP_STRINGS, lambda n: [f"stop {i}" for i in range(n)]),
        ("stop", options.MAX_STOP_LENGTH, lambda n: "a" * n),
        ("n", options.MAX_CHOICES, int),
        ("prompt", options.MAX_CHOICES, lambda n: ["a"] * n),
        ("logprobs", options.MAX_LOGPROBS, int),
        ("top_logprobs", options.MAX_LOGPROBS, int),
        ("n_probs", options.MAX_LOGPROBS, int),
        ("grammar", options.MAX_GRAMMAR_LENGTH, lambda n: 'root ::= "a"'.ljust(n)),
        ("logit_bias", options.MAX_LOGIT_BIASES, lambda n: [[70, 0.0]] * n),
        ("logit_bias", options.MAX_BIASED_TEXT_LENGTH, lambda n: {"a" * n: 0.0}),
        ("dry_sequence_breakers", 64, lambda n: ["a"] * n),
        ("samplers", 32, lambda n: ["top_k"] * n),
    ],
)
def test_an_option_may_reach_its_limit_but_not_pass_it(capped, field, limit, value_of):
    def complete(size):
        body = {"prompt": "Once", "max_tokens": 1, "logprobs": True, field: value_of(size)}
        return post(capped, "/v1/completions", body)

    assert complete(limit).status_code == 200
    error = refusal(complete(limit + 1))
    assert error["param"].startswith(field) and str(limit) in error["message"]


def test_a_prompt_may_fill_the_context_but_for_one_token(capped):
    def complete(tokens):
        return post(capped, "/completion", {"prompt": [70] * tokens, "ignore_eos": True})

    assert complete(2047).json()["stop_type"] == "limit"
    assert refusal(complete(2048))["code"] == "context_length_exceeded"


def huge():
    """Tokenizing all of it gives 1.5 tokens a character, and going by its start gives 1."""
    return "a" * 4 * MIB + "é" * 4 * MIB


@pytest.mark.parametrize(
    ("path", "body_of"),
    [
        (CHAT, lambda text: {"messages": [user(text)]}),
        ("/completion", lambda text: {"prompt": text}),
        ("/completion", lambda text: {"prompt": [1, text]}),
    ],
)
def test_a_huge_prompt_is_refused_from_its_start_alone(capped, path, body_of):
    error = refusal(post(capped, path, body_of(huge())))
    assert error["code"] == "context_length_exceeded"
    assert error["n_prompt_tokens"] == pytest.approx(len(huge()), rel=0.01)


def test_a_prompt_as_large_as_a_body_is_refused_within_the_memory(capped):
    response = post(capped, CHAT, {"messages": [user("a" * (MAX_BODY_BYTES - 1024))]})
    assert refusal(response)["code"] == "context_length_exceeded"


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses", "/api/chat"])
def test_every_dialect_may_reach_the_limit_on_messages_but_not_pass_it(capped, path):
    def complaint(count):
        messages = [user("a")] * count
        return str(refusal(post(capped, path, {"messages": messages, "input": messages})))

    assert "2048" in complaint(options.MAX_MESSAGES)
    assert f"at most {options.MAX_MESSAGES}" in complaint(options.MAX_MESSAGES + 1)


def test_an_upload_may_pause_but_not_outlast_its_time(models, monkeypatch):
    body = json.dumps(HELLO).encode()
    with (
        gateway_in_process(model=str(models["full"]), ctx=256) as server,
        connected(server) as paused,
        connected(server) as stalled,
    ):
        paused.request("POST", CHAT, body[:9], {"Content-Length": len(body)})
        assert chat(server, [user("Hi")]).text
        monkeypatch.setattr(web, "UPLOAD_SECONDS", 0.2)
        stalled.request("POST", CHAT, body[:9], {"Content-Length": len(body)})
        assert stalled.getresponse().status == 408
        paused.send(body[9:])
        assert paused.getresponse().status == 200


def test_a_template_that_loops_fails_only_the_request_that_makes_it(models, tmp_path):
    template = tmp_path / "looping.jinja"
    loops = "{% for _ in range(99999) %}" * 2 + "{% endfor %}" * 2
    template.write_text("{{ messages[0].content }}{% if spin %}" + loops + "{% endif %}")
    flags = ("--model", models["full"], "--ctx", 256, "--chat-template-file", template)
    with gateway(*flags) as server, connected(server) as spinning:
        spinning.request("POST", CHAT, json.dumps(HELLO | {"chat_template_kwargs": {"spin": 1}}))
        assert chat(server, [user("Meanwhile")]).text
        response = spinning.getresponse()

        assert response.status == 400 and b"template" in response.read()
        assert chat(server, [user("Afterwards")]).text
