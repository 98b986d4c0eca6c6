"""Seeded nonsense from both sides: requests to a real worker, and answers from an upstream."""

import copy
import json
import random
import re
from itertools import islice
from types import SimpleNamespace

import pytest
from aiohttp import web

from engine.protocol.options import SAMPLER_ORDER, SamplingOptions
from tests.support.fakes import fake_server
from tests.support.servers import eventually, gateway, post, records, talking, user
from tests.support.tiny_models import TOKENS

SEEDS = range(3)
CHAT = "/v1/chat/completions"

EXTREMES = {
    float: [0, 1, -1, 1e-40, 1e-6, 0.5, 0.99, 2, 1e6, -1e6],
    int: [0, 1, -1, 2, 300, 2**31 - 1],
}
TEXTS = ["", " ", "\0", "a", "\n\n", "é😀\u202e", "<s>", "<|im_end|>", "<0xFF>", "ab" * 120]
GBNF_ATOMS = [
    *('"a"', '""', "[a-z]", "[^a]", "[^\\x00-\\U0010FFFF]", "[z-a]", "[]", ".", "root", "other"),
    *('"\\x00"', '"\\xff"', '"\\ud800"', '"\\UFFFFFFFF"', '"é"', "\0", "missing"),
    *("<[2]>", "<[270]>", "!<[270]>", "<[99999]>", "<|im_start|>", "<s>", "!<s>", "<a>"),
]
GBNF_REPEATS = ["", "", "", "*", "+", "?", "{0}", "{2}", "{3,1}", "{0,50}", "{1999}", "{9999999}"]


def gbnf(dice, depth=2):
    if depth and dice.random() < 0.6:
        parts = [gbnf(dice, depth - 1) for _ in range(dice.randint(1, 3))]
        return f"({dice.choice([' ', ' | ']).join(parts)}){dice.choice(GBNF_REPEATS)}"
    atom = dice.choice(GBNF_ATOMS[:3] if dice.random() < 0.5 else GBNF_ATOMS)
    return atom + dice.choice(GBNF_REPEATS[:6])


def odd_request(dice):
    def some(values, most=3):
        return dice.choices(values, k=dice.randint(0, most))

    tokens = [0, 1, 2, 3, 4, 259, len(TOKENS) - 1]
    fields = SamplingOptions.model_fields
    choices = {n: EXTREMES[f.annotation] for n, f in fields.items() if f.annotation in EXTREMES}
    choices |= {
        "mirostat": [1, 2],
        "samplers": [some([*SAMPLER_ORDER, "adaptive_p"], 6)],
        "dry_sequence_breakers": [some(TEXTS)],
        "logit_bias": [[[t, dice.choice([False, 1e6, -1e6])] for t in some(tokens + TEXTS)]],
        "stop": [some(TEXTS)],
        "n": [2, 5],
        "n_probs": [1, 256],
        "n_keep": [-1, 1, 254, 255, 9999],
        "truncation": ["auto"],
        **{flag: [True, False] for flag in ("stream", "deterministic", "ignore_eos")},
        **{
            flag: [True, False]
            for flag in ("cache_prompt", "return_progress", "post_sampling_probs")
        },
    }
    body = {name: dice.choice(choices[name]) for name in dice.sample(list(choices), 8)}
    body["max_tokens"] = dice.choice([0, 1, 8, 8, 30])
    if dice.random() < 0.4:
        body["grammar"] = f"root ::= {gbnf(dice)}\nother ::= {gbnf(dice)}"
    if dice.random() < 0.3:
        return CHAT, body | {"messages": [user("".join(some(TEXTS)))]}
    prompt = dice.choice(["".join(some(TEXTS)), some(tokens + TEXTS), [some(tokens), "a"]])
    return dice.choice(["/completion", "/v1/completions"]), body | {"prompt": prompt}


@pytest.fixture(scope="module")
def engine(models):
    with gateway("--model", models["full"], "--ctx", 256) as server:
        yield server


def assert_survives(server, path, body):
    restarts = server.metric("warmslot_worker_restarts_total")
    response = post(server, path, body)
    assert response.status_code in (200, 400) and "server_error" not in response.text, body
    assert server.metric("warmslot_worker_restarts_total") == restarts, body
    return response


@pytest.mark.parametrize("seed", SEEDS)
def test_no_request_crashes_a_worker(engine, seed):
    dice = random.Random(seed)
    statuses = [assert_survives(engine, *odd_request(dice)).status_code for _ in range(50)]
    assert statuses.count(200) > 5


def test_an_explosive_grammar_fails_only_its_own_request(models):
    doubling = "".join(f'r{n} ::= r{n + 1} "a" | r{n + 1} "b"\n' for n in range(40))
    explosive = {"prompt": "a", "grammar": f'root ::= "a" r0\n{doubling}r40 ::= "a"'}
    with (
        gateway("--model", models["full"], "--ctx", 32768) as server,
        talking(server, grammar='root ::= "Once" [0-9]+') as (_, lines),
    ):
        refused = assert_survives(server, "/completion", explosive)
        assert "too ambiguous" in refused.json()["error"]["message"]

        generated = max(slot["n_prompt_tokens"] for slot in json.loads(server.get("/slots")))
        chunks = (json.loads(line[6:]) for line in lines if line)
        said = (chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        assert re.fullmatch(r"Once\d+", "".join(islice(said, generated + 50)))


@pytest.mark.parametrize("source", ["(" * 100_000, '(("a"{0,999}){0,999}){0,999}'], ids=len)
def test_a_grammar_too_deep_or_too_repetitive_to_compile_is_a_400(engine, source):
    body = {"prompt": "a", "grammar": f"root ::= {source}"}
    assert assert_survives(engine, "/completion", body).status_code == 400


JUNK = [None, True, -1, 2**64 - 1, 1e308, "", "a", [], [[]], [None], ["a"], {}, {"a": {}}, [{}]]
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}
SAID = {"role": "assistant", "content": "Yes", "reasoning_content": "So", "tool_calls": [CALL]}
SCORES = [{"token": "a", "logprob": -1.0, "top_logprobs": []}]
CHOICE = {"index": 0, "delta": SAID, "message": SAID, "text": "Yes"}
# Has the fields of every route's answer.
LAST_CHUNK = {
    "model": "odd",
    "choices": [CHOICE | {"finish_reason": "stop", "logprobs": {"content": SCORES}}],
    "content": "Yes",
    "stop": True,
    "data": [{"index": 0, "embedding": [1.0]}],
    "usage": {
        "prompt_tokens": 9,
        "completion_tokens": 1,
        "prompt_tokens_details": {"cached_tokens": 2},
    },
    "timings": {
        "cache_n": 2,
        "prompt_n": 7,
        "prompt_ms": 1.0,
        "warmslot": {"slot": 0, "reused": {"pool": 2}, "known": 2},
    },
}
ERROR = {"error": {"message": "No", "code": 400, "type": "a", "n_prompt_tokens": 9, "n_ctx": 8}}
ASKED = {"messages": [user("Hi")], "input": "Hi", "prompt": "Hi"}
GENERATING = [CHAT, "/v1/completions", "/completion", "/v1/messages", "/v1/responses", "/api/chat"]
ROUTES = [*GENERATING, "/api/generate", "/v1/embeddings", "/embedding", "/api/embed"]


def spoiled(dice, value):
    """The value with one of its parts replaced by junk."""
    if not (isinstance(value, dict | list) and value) or dice.random() < 0.15:
        return dice.choice(JUNK)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    value, key = copy.copy(value), dice.choice(keys)
    value[key] = spoiled(dice, value[key])
    return value


@pytest.fixture(scope="module")
def relayed():
    """A gateway, and the script of its upstream: a status and the chunks of each answer."""
    script = SimpleNamespace()

    async def list_models(_):
        return web.json_response({"data": [{"id": "odd"}]})

    async def answer(request):
        if script.status == 200 and (await request.json()).get("stream"):
            return web.Response(text="".join(f"data: {json.dumps(c)}\n\n" for c in script.chunks))
        return web.json_response(script.chunks[-1], status=script.status)

    paths = [CHAT, "/v1/completions", "/completion", "/v1/embeddings"]
    routes = [web.get("/v1/models", list_models), *(web.post(path, answer) for path in paths)]
    with fake_server(routes) as upstream, gateway("--upstream", upstream.url) as server:
        yield server, script


def relay(relayed, path, streams, *chunks, status=200):
    server, script = relayed
    script.status, script.chunks = status, chunks
    response = post(server, path, ASKED | {"stream": streams})
    assert response.status_code in (200, 400, 502), (path, chunks)
    assert "ERROR" not in server.output, (path, streams, chunks)
    return response


@pytest.mark.parametrize("seed", SEEDS)
def test_no_answer_from_an_upstream_fails_the_gateway(relayed, seed):
    dice, statuses = random.Random(seed), set()
    for _ in range(100):
        chunks = [{"choices": [CHOICE]}, dice.choice([LAST_CHUNK] * 5 + [ERROR])]
        status = dice.choice([200, 400]) if chunks[1] is ERROR else 200
        at = dice.choice([0, 1, 1, 1])
        chunks[at] = spoiled(dice, chunks[at])
        path, streams = dice.choice(ROUTES), dice.random() < 0.5
        statuses.add(relay(relayed, path, streams, *chunks, status=status).status_code)
    assert 200 in statuses


@pytest.mark.parametrize("choices", [["a"], [None], True, {"a": 1}])
def test_a_chunk_with_odd_choices_is_passed_on(relayed, choices):
    assert relay(relayed, CHAT, True, {"choices": choices}, LAST_CHUNK).text.endswith("[DONE]\n\n")


@pytest.mark.parametrize("whole", [[], {}, {"data": [{}]}])
def test_an_answer_with_no_vectors_is_a_502(relayed, whole):
    assert relay(relayed, "/embedding", False, whole).status_code == 502


def test_an_impossible_count_or_slot_is_left_out_of_the_books(relayed):
    odd = {"usage": {"completion_tokens": 1e308}, "timings": {"warmslot": {"slot": ["a"]}}}
    request_id = relay(relayed, CHAT, False, LAST_CHUNK | odd).headers["X-Request-Id"]
    (record,) = eventually(lambda: [r for r in records(relayed[0]) if r["id"] == request_id])
    assert not {"generated_tokens", "slot"} & record.keys()
