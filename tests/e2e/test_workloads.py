"""Token counts on replayed team traffic, against what a perfect cache would compute."""

import json
from collections import Counter

import pytest
from redis import Redis

from engine.protocol.blocks import chain, root_hash
from engine.protocol.tokens import as_tokens
from tests.support.servers import chat, gateway, post, records, replay, system, text, user


@pytest.mark.parametrize("workload", ["team", "agents", "documents"])
def test_the_engine_computes_what_a_perfect_cache_would(models, workload):
    with gateway("--model", models["full"]) as server:
        result = replay(workload, server)
        told = result["prompt"] - result["computed"]
        assert server.metric("warmslot_cached_tokens_total") == told
        assert server.metric("warmslot_prompt_tokens_total") == result["prompt"]
    assert result["computed"] <= 1.05 * result["ideal"]


def test_a_pool_of_one_and_a_half_conversations_is_enough(models, kind):
    with gateway("--model", models[kind], "--kv-tokens", 2700) as server:
        result = replay("team", server)
        longest = max(r["prompt_tokens"] + r["generated_tokens"] for r in records(server))
        assert server.metric("warmslot_cached_tokens_total", tier="ram") > 0
    assert 1.5 * longest >= 2700
    assert result["computed"] <= (1.05 if kind == "full" else 1.15) * result["ideal"]


@pytest.mark.parametrize("seed", [1, 2])
def test_two_workers_share_a_team_through_redis(models, redis, seed):
    with gateway("--model", models["full"], "--workers", 2, "--redis", redis.url) as server:
        result = replay("team", server, seed=seed)
        served = Counter(record["backend"] for record in records(server))

    assert result["computed"] <= 1.3 * result["ideal"]
    assert min(served["worker-0"], served["worker-1"]) >= 0.3 * result["requests"]


def test_a_conversation_returns_to_the_worker_and_slot_that_redis_names(models, redis):
    store = Redis(port=redis.port, decode_responses=True)
    with gateway("--model", models["full"], "--workers", 2, "--redis", redis.url) as server:
        histories = [[system(text(n, 300)), user("Hello")] for n in range(6)]
        for history in histories:
            history.append(chat(server, history).message)
        places = set()
        identity = json.loads(server.get("/api/tags"))["models"][0]["digest"][:32]
        for history in reversed(histories):
            prompt = post(server, "/apply-template", {"messages": history[:2]}).json()["prompt"]
            tokens = post(server, "/tokenize", {"content": prompt, "add_special": True}).json()
            block = chain(root_hash(identity, ""), as_tokens(tokens["tokens"]))[-1].hex()
            (named,) = (
                key for key in store.keys("*:blocks:*|slot:*") if store.sismember(key, block)
            )
            reply = chat(server, [*history, user("More")])
            slot = reply.body["timings"]["warmslot"]["slot"]

            assert f":{reply.backend}/" in named and named.endswith(f"|slot:{slot}")
            assert reply.cached > 300
            places.add(reply.backend)
        assert places == {"worker-0", "worker-1"}
        assert all(store.ttl(key) != -1 for key in store.keys())  # noqa: SIM118


def test_a_turn_shorter_than_a_block_returns_to_the_worker_that_has_its_reply(models):
    with gateway("--model", models["full"], "--workers", 2, "--cache-disk", 0) as server:
        for number in range(4):
            history = [user(f"Question {number}")]
            history += [chat(server, history, max_tokens=300).message, user("More")]
            assert chat(server, history).cached > 300
