"""Keys, cache scopes, limits and fair shares."""

import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from redis import Redis

from gateway.auth.keys import scope_of
from tests.support.servers import (
    chat,
    eventually,
    gateway,
    http,
    llama_server,
    post,
    records,
    run,
    talking,
    text,
    user,
)

KEYS = """
[[keys]]
name = "ops"
key = "ops-secret"
admin = true
[[keys]]
name = "red-1"
key = "red-1-secret"
team = "red"
[[keys]]
name = "red-2"
key = "red-2-secret"
team = "red"
[[keys]]
name = "blue"
key = "blue-secret"
team = "blue"
[[keys]]
name = "red"
key = "loner-secret"
[[keys]]
name = "one-at-a-time"
key = "single-secret"
max_concurrent = 1
[[keys]]
name = "metered"
key = "metered-secret"
tokens_per_minute = 300
"""
HELLO = {"messages": [user("Hi")], "max_tokens": 1}
CHAT = "/v1/chat/completions"


def test_only_health_is_open_and_only_admins_see_others(models, config):
    with gateway("--model", models["full"], *config(KEYS)) as server:

        def get(path, key):
            return http.get(server.url + path, headers={"x-api-key": key}).status_code

        assert [post(server, CHAT, HELLO, key).status_code for key in (None, "x")] == [401, 401]
        assert post(server, "/v1/messages", HELLO).json()["error"]["type"] == "authentication_error"
        assert (get("/health", ""), get("/v1/models", ""), get("/v1/models", "blue-secret")) == (
            200,
            401,
            200,
        )
        for path in ("/metrics", "/slots"):
            assert [get(path, key) for key in ("", "blue-secret", "ops-secret")] == [401, 403, 200]


def test_a_team_shares_its_cache_and_nobody_else_sees_it(models, config, redis):
    secret_prompt = [user("Zanzibar " + text(1, 400))]
    with gateway("--model", models["full"], "--redis", redis.url, *config(KEYS)) as server:
        chat(server, secret_prompt, "red-1-secret")
        assert chat(server, secret_prompt, "red-2-secret").computed == 1
        assert chat(server, secret_prompt, "loner-secret").cached == 0
        scope = {"X-Warmslot-Scope": scope_of(team="red")}
        forged = post(server, CHAT, HELLO | {"messages": secret_prompt}, "blue-secret", **scope)
        assert forged.json()["timings"]["cache_n"] == 0

        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer red-1-secret\x00\r\n\r\n")
            connection.recv(1000)
        store = Redis(port=redis.port)
        store.config_set("rdbcompression", "no")
        stored = b"".join(key + (store.dump(key) or b"") for key in store.scan_iter())
        seen = (
            stored.decode(errors="replace") + server.output + server.get("/metrics", "ops-secret")
        )
    assert "Zanzibar" not in seen and "-secret" not in seen


@pytest.mark.parametrize("flags", ["", "-np 2", "-np 1", "-np 2 --slot-save-path {}"])
def test_a_shared_llama_server_computes_each_teams_prompt_afresh(models, config, tmp_path, flags):
    with (
        llama_server(models["full"], *flags.format(tmp_path).split()) as upstream,
        gateway("--upstream", upstream.url, *config(KEYS)) as server,
    ):

        def cost(messages, key):
            before = upstream.metric("llamacpp:prompt_tokens_total")
            chat(server, messages, key, cache_prompt=True)
            return upstream.metric("llamacpp:prompt_tokens_total") - before

        opening, prompt = text(2, 100), [user(text(2, 100) + text(3, 500))]
        assert cost(prompt, "red-1-secret") > 600
        assert cost(prompt, "red-2-secret") == 1
        # Keeping little of one's own slot makes llama-server search everyone's saved prompts.
        for _ in range(4):
            cost([user(opening + text(4, 900))], "blue-secret")
        assert cost(prompt, "blue-secret") > 500  # all but its own opening
        assert post(server, CHAT, HELLO | {"n": 2}, "blue-secret").json()["error"]["param"] == "n"


def test_a_reserved_upstream_serves_its_team_alone(models, config):
    with llama_server(models["window"]) as upstream:
        reserved = f'[[upstream]]\nurl = "{upstream.url}"\nteam = "red"\n'
        with gateway("--model", models["full"], *config(reserved + KEYS)) as server:
            assert (
                chat(server, [user("Hi")], "red-1-secret", model="window", n=2).backend
                != "worker-0"
            )
            assert chat(server, [user("Hi")], "loner-secret", model="window").backend == "worker-0"
            assert "window" not in server.get("/v1/models", "blue-secret")


def test_keys_are_added_and_revoked_without_a_restart(models, config):
    flags = config("# No keys yet")
    with gateway("--model", models["full"], *flags) as server:
        assert post(server, CHAT, HELLO).status_code == 200
        key = run("keys", "add", 'say "hi"', "--team", "red", *flags).stdout.strip()
        assert key not in flags[1].read_text()
        assert [post(server, CHAT, HELLO, one).status_code for one in (key, None)] == [200, 401]
        assert "same name" in run("keys", "add", 'say "hi"', *flags).stderr

        config("not = [toml")
        assert post(server, CHAT, HELLO, key).status_code == 200
        config("")
        assert [post(server, CHAT, HELLO, one).status_code for one in (key, None)] == [401, 401]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
    ],
)
def test_without_keys_other_web_pages_are_refused(served, headers, status):
    response = post(served, CHAT, HELLO, **headers)
    assert response.status_code == status
    assert "Access-Control-Allow-Origin" not in response.headers


def test_limits_hold_across_replicas(models, config, redis):
    flags = ("--model", models["full"], "--redis", redis.url, *config(KEYS))
    with gateway(*flags) as first, gateway(*flags) as second:
        with talking(first, "single-secret"):
            refusal = post(second, CHAT, HELLO, "single-secret")
            assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
        eventually(lambda: post(second, CHAT, HELLO, "single-secret").status_code == 200)

        chat(first, [user(text(5, 500))], "metered-secret")
        refusal = post(second, CHAT, HELLO, "metered-secret")
        assert refusal.status_code == 429 and 30 < int(refusal.headers["Retry-After"]) < 60


def test_a_colleague_is_not_stuck_behind_a_hundred_requests(models, config):
    flags = ("--model", models["full"], "--slots", 1, "--max-queue", 100, *config(KEYS))
    with gateway(*flags) as server, ThreadPoolExecutor(101) as threads:

        def queued(count):
            return eventually(
                lambda: server.metric("warmslot_queued_requests", "ops-secret") == count
            )

        with talking(server, "red-1-secret", n=4):
            replies = [
                threads.submit(chat, server, [user(text(n, 50))], "red-1-secret")
                for n in range(100)
            ]
            queued(100)
            refusal = post(server, CHAT, HELLO, "red-1-secret")
            assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "1")
            replies.append(threads.submit(chat, server, [user("Hi")], "blue-secret"))
            queued(101)
        assert all(reply.result().text for reply in replies)
        order = [record["key"] for record in records(server) if record["status"] == 200]
    assert "blue" in order[:2]


def test_shares_are_fair_when_the_pool_is_the_limit_and_not_the_slots(models, config):
    flags = ("--model", models["full"], "--kv-tokens", 2048, *config(KEYS))
    with gateway(*flags) as server, ThreadPoolExecutor(40) as threads:
        for number in range(40):
            threads.submit(chat, server, [user(text(number, 1100))], "red-1-secret", max_tokens=100)
        eventually(lambda: server.metric("warmslot_queued_requests", "ops-secret") > 25)
        finished_before = len(records(server))
        chat(server, [user(text(99, 1100))], "blue-secret")
        threads.shutdown()
        assert [record["key"] for record in records(server)].index("blue") <= finished_before + 4


def test_a_reply_that_is_hung_up_on_still_counts(models, config):
    with gateway("--model", models["full"], *config(KEYS)) as server:
        with talking(server, "metered-secret") as (_, lines):
            assert len(list(islice(lines, 1000))) == 1000
        eventually(lambda: records(server))
        assert post(server, CHAT, HELLO, "metered-secret").status_code == 429
