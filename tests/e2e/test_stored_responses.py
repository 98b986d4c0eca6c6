"""`previous_response_id` and item references, on two replicas that share an engine and a Redis."""

import json
import signal
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
from redis import Redis

from bench import servers as processes
from bench.tools import llama_source
from gateway.dialects.responses import memory
from gateway.state import redis_link, shelves_in_redis
from tests.support import servers
from tests.support.in_process import gateway_in_process
from tests.support.servers import eventually, http, post, text, user

PATH = "/v1/responses"
KEYS = [
    {"name": "ann", "key": "ann", "team": "red"},
    {"name": "bob", "key": "bob", "team": "red"},
    {"name": "eve", "key": "eve", "admin": True},
]
BRIEF = {"max_output_tokens": 6, "temperature": 0, "ignore_eos": True}
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": "weather", "parameters": PLACE, "strict": False}]
CALLING = (
    "<think>\nIt may snow.\n</think>\n\nLooking.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
)


@pytest.fixture(scope="module")
def site(models, tmp_path_factory):
    template = llama_source() / "models" / "templates" / "Qwen-Qwen3-0.6B.jinja"
    flags = ("--model", models["full"], "--ctx", 4096, "--chat-template-file", template)
    flags += ("--threads", 1, "--api-key", "inner", "--cache-dir", tmp_path_factory.mktemp("cache"))
    with ExitStack() as stack:
        # On a busy machine, Redis must not be taken for gone.
        stack.enter_context(mock.patch.object(redis_link, "ANSWER_SECONDS", 10))
        redis = stack.enter_context(servers.redis())
        worker = stack.enter_context(processes.warmslot(*flags, command="worker"))
        upstream = {"url": worker.url, "key": "inner"}
        settings = {"upstream": [upstream], "redis": redis.url, "keys": KEYS}
        one, other = (stack.enter_context(gateway_in_process(**settings)) for _ in range(2))
        admin = stack.enter_context(Redis(port=redis.port))
        yield SimpleNamespace(one=one, other=other, redis=redis, admin=admin)


def ask(server, items, key="ann", path=PATH, **fields):
    return post(server, path, BRIEF | {"input": items} | fields, key)


def respond(server, items, key="ann", **fields):
    answer = ask(server, items, key, **fields)
    assert answer.status_code == 200, answer.text
    if fields.get("stream"):
        return json.loads(answer.text.rpartition("data: ")[2])["response"]
    return answer.json()


def stored(server, method, response, key="ann"):
    url = f"{server.url}{PATH}/{response['id']}"
    return http.request(method, url, headers={"Authorization": f"Bearer {key}"})


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def tokens(response):
    usage = response["usage"]
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def refusal(answer):
    return answer.status_code, answer.json()["error"]["param"]


def shelved(site):
    keys = site.admin.scan_iter("*:shelves-v1:entry:*", count=10_000)
    return {key: site.admin.hget(key, "data") for key in keys}


def test_a_chain_across_replicas_has_the_prompts_of_the_whole_conversation(site):
    whole, previous, computed = [], None, 0
    for turn, server in enumerate([site.one, site.other] * 2):
        said = user(text(f"chain {turn}", 200))
        fields = {"previous_response_id": previous, "instructions": "Be brief."}
        counted = ask(server, [said], path=f"{PATH}/input_tokens", **fields).json()["input_tokens"]
        response = respond(server, said["content"], stream=turn > 1, **fields)
        assert (response["store"], response["previous_response_id"]) == (True, previous)
        prompt, cached = tokens(response)
        assert prompt == counted and cached >= computed
        sent_whole = respond(server, [*whole, said], instructions="Be brief.", store=False)
        assert tokens(sent_whole) == (prompt, prompt - 1)
        whole, previous, computed = [*whole, said, *response["output"]], response["id"], prompt


def test_instructions_are_not_carried_over_and_a_response_can_be_continued_twice(site):
    first = respond(site.one, "Hi", instructions=text("instructions", 100))
    for said in ("Left?", "Right?"):
        prompt, _ = tokens(respond(site.other, said, previous_response_id=first["id"]))
        whole = respond(site.other, [user("Hi"), *first["output"], user(said)])
        assert tokens(whole) == (prompt, prompt - 1)


@pytest.mark.parametrize("streams", [False, True])
def test_the_vercel_sdks_tool_loop(site, streams):
    """Its second step refers to the first one's thinking and text, and repeats the call."""
    asked = {"role": "user", "content": [{"type": "input_text", "text": f"Oslo? {streams}"}]}
    fields = {"tools": TOOLS, "tool_choice": "auto", "stream": streams}
    script = {"grammar": f"root ::= {json.dumps(CALLING)}", "max_output_tokens": 500}
    first = respond(site.one, [asked], ignore_eos=False, **fields, **script)
    assert [item["type"] for item in first["output"]] == ["reasoning", "message", "function_call"]
    call = {key: first["output"][-1][key] for key in ("type", "call_id", "name", "arguments")}
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Snow"}

    second = respond(site.other, [asked, *references(first)[:2], call, result], **fields)
    prompt, cached = tokens(second)
    assert cached >= first["usage"]["input_tokens"]
    untyped = [{"id": item["id"]} for item in first["output"]]
    for items in (first["output"], references(first), untyped):
        assert tokens(respond(site.one, [asked, *items, result], **fields)) == (prompt, prompt - 1)
    chained = respond(site.one, [result], previous_response_id=first["id"], **fields)
    assert tokens(chained) == (prompt, prompt - 1)


def assert_unknown(server, response, key="ann"):
    continued = ask(server, "More", key, previous_response_id=response["id"])
    assert refusal(continued) == (400, "previous_response_id")
    assert refusal(ask(server, [user("Hi"), *references(response)], key)) == (404, "input.1")
    assert [stored(server, m, response, key).status_code for m in ("GET", "DELETE")] == [404, 404]


def test_a_response_belongs_to_its_scope_until_it_is_deleted(site):
    response = respond(site.one, "Hi")
    assert_unknown(site.one, response, "eve")
    assert stored(site.other, "GET", response, "bob").json() == response
    assert stored(site.other, "DELETE", response, "bob").json()["deleted"] is True
    assert_unknown(site.one, response)


def test_nothing_is_written_unless_it_is_to_be_stored(site):
    first = respond(site.one, "Hi")
    before = shelved(site)
    second = respond(site.one, "More", previous_response_id=first["id"], store=False)
    assert second["store"] is False and shelved(site) == before
    assert_unknown(site.one, second)


def test_neither_redis_nor_the_log_has_a_text_or_an_id(site, caplog):
    caplog.set_level("INFO", "warmslot.requests")
    with site.admin.monitor() as monitor:
        first = respond(site.one, "A private matter", instructions="A private rule")
        second = respond(site.other, references(first), previous_response_id=first["id"])
        assert stored(site.one, "GET", second).json() == second
        site.admin.echo("the end")
        heard = ""
        while "the end" not in heard:
            heard += str(monitor.connection.read_response())
    assert "shelves-v1:entry" in heard and PATH in caplog.text
    ids = [first["id"], second["id"], first["output"][0]["id"]]
    for secret in ("private", *(each.partition("_")[2][:16] for each in ids)):
        assert secret not in heard + caplog.text
    assert first["id"][5:21] not in first["output"][0]["id"]
    assert all(site.admin.pttl(key) > 0 for key in site.admin.scan_iter("*:shelves-v1:*"))


def test_a_chain_is_stored_once_read_in_one_trip_and_never_shortened(site, monkeypatch):
    operations, run = [], shelves_in_redis.RedisShelves._run

    def noting(self, *operation):
        operations.append(operation[0])
        return run(self, *operation)

    monkeypatch.setattr(shelves_in_redis.RedisShelves, "_run", noting)
    previous, turns = None, []
    for turn in range(8):
        before = shelved(site)
        previous = respond(site.one, text(turn, 100), previous_response_id=previous)["id"]
        turns += [(k, v) for k, v in shelved(site).items() if k not in before and b":turn/" in k]
    assert operations == ["write", *["read", "write"] * 7]
    assert len(turns[-1][1]) < 1.2 * len(turns[1][1])

    name, data = turns[2]
    site.admin.hset(name, "data", data[:-1] + bytes([data[-1] ^ 1]))
    assert refusal(ask(site.one, "More", previous_response_id=previous))[0] == 400
    site.admin.hset(name, "data", data)
    site.admin.hset(turns[4][0], "parent", "")
    assert refusal(ask(site.one, "More", previous_response_id=previous))[0] == 400


def test_reading_renews_a_whole_chain(site):
    before = shelved(site)
    second = respond(site.one, "More", previous_response_id=respond(site.one, "Hi")["id"])
    turns = [key for key in shelved(site) if key not in before and b":turn/" in key]
    for key in turns:
        site.admin.expire(key, 100)
    respond(site.other, "Again", previous_response_id=second["id"], store=False)
    assert [site.admin.ttl(key) > 29 * 86400 for key in turns] == [True, True]


def test_a_history_has_a_size_limit(site, monkeypatch):
    monkeypatch.setattr(memory, "MAX_HISTORY_BYTES", 6000)
    first = respond(site.one, text("limit", 1000))
    second = respond(site.one, text("over", 1000), previous_response_id=first["id"])
    assert (first["store"], second["store"]) == (True, False)
    assert refusal(ask(site.one, references(first) * 100)) == (413, "input")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"previous_response_id": 7}, (400, "previous_response_id")),
        ({"previous_response_id": "resp_" + "f" * 5000}, (400, "previous_response_id")),
        ({"input": [{"type": "item_reference"}]}, (400, "input.0.id")),
        ({"input": [{"type": "item_reference", "id": "é"}]}, (404, "input.0")),
        ({"input": [{"id": "msg_1"}] * 10_001}, (400, "input")),
        ({"input": []}, (400, "input")),
    ],
)
def test_a_bad_reference_is_named(site, fields, expected):
    assert refusal(ask(site.one, "Hi", **fields)) == expected


def test_while_redis_is_frozen_replies_are_not_stored_and_none_is_continued(site, monkeypatch):
    first = respond(site.one, "Hi")
    monkeypatch.setattr(shelves_in_redis, "WAIT_SECONDS", 0.2)
    monkeypatch.setattr(redis_link, "ANSWER_SECONDS", 0.2)
    site.redis.process.send_signal(signal.SIGSTOP)
    try:
        answer = ask(site.one, "More", previous_response_id=first["id"])
        assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
        assert stored(site.one, "DELETE", {"id": "resp_1"}).status_code == 503
        for streams in (False, True):
            assert respond(site.one, "Hi", stream=streams)["store"] is False
    finally:
        monkeypatch.undo()
        site.redis.process.send_signal(signal.SIGCONT)
    for server in (site.one, site.other):
        eventually(lambda s=server: ask(s, "More", previous_response_id=first["id"]).is_success)
