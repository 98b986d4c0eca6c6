"""What one key can do to the gateway, and that another key is served meanwhile."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import unquote

import brotli
import httpx
import psutil
import pytest
from aiohttp import web

from bench.servers import free_port, patched
from engine.protocol.web import USER_HEADER
from tests.support.fakes import fake_server
from tests.support.local_models import states, table
from tests.support.servers import chat, eventually, gateway, http, post, records, talking, user
from tests.support.sockets import connected
from tests.support.teams import keys_toml

CHAT = "/v1/chat/completions"
HI = [user("Hi")]
MIB = 2**20
ODD_NAME = "Zoë\r\nX: 100%"
MORE_KEYS = f"""
[[keys]]
name = {json.dumps(ODD_NAME)}
key = "odd"
[[keys]]
name = "metered"
key = "metered"
tokens_per_minute = 60
[[keys]]
name = "single"
key = "single"
max_concurrent = 1
"""
SILENCE_SECONDS = 2.5
# A worker notes who asks, and obeys the fields `dies` and `waits`.
FAULTS = """
import sys
if "serve" in sys.orig_argv:
    from gateway.backends import endpoint
    endpoint.SILENCE_SECONDS, endpoint.POLL_SECONDS = {silence}, 0.1
elif "engine" in sys.orig_argv:
    import asyncio, os, pathlib
    from engine.protocol import web
    parse, folder = web.parse_json, pathlib.Path({folder!r})
    async def parse_json(data, request):
        body = await parse(data, request)
        if request.path == "/v1/chat/completions":
            (folder / "user").write_text(request.headers.get(web.USER_HEADER, ""))
            if "dies" in body:
                os._exit(1)
            if "waits" in body and not (folder / body["waits"]).exists():
                (folder / body["waits"]).touch()
                await asyncio.Event().wait()
        return body
    web.parse_json = parse_json
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("isolation")


@pytest.fixture(scope="module")
def server(models, folder):
    tables = table("full", source=models["full"], load_on_startup=True, ctx=2048, slots=4)
    tables += table("spare", source=models["window"], ctx=256)
    text = f'default_model = "full"\n{tables}{keys_toml("red", "blue")}{MORE_KEYS}'
    (file := folder / "warmslot.toml").write_text(text)
    with (
        patched(FAULTS.format(silence=SILENCE_SECONDS, folder=str(folder))),
        gateway("--config", file) as server,
    ):
        yield server


def metric(server, name):
    return server.metric(f"warmslot_{name}", "admin")


def begin(stack, server, path, body, key="red"):
    connection = stack.enter_context(connected(server))
    connection.request("POST", path, json.dumps(body), {"x-api-key": key})
    return connection


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HI, "n": 128}),
        ("/completion", {"prompt": "Once", "n_cmpl": 128}),
        ("/v1/completions", {"prompt": [f"{n} " + "a" * 1000 for n in range(128)]}),
    ],
)
def test_a_backlog_of_completions_stays_in_the_fair_queue(server, path, fields):
    with ExitStack() as stack:
        for _ in range(16):
            begin(stack, server, path, fields | {"max_tokens": 1500, "ignore_eos": True})
        eventually(lambda: metric(server, "queued_requests") == 15)
        begin(stack, server, CHAT, {"messages": HI, "waits": f"beside{len(path)}"}, "blue")
        eventually(lambda: metric(server, "active_requests") == 2)
        assert metric(server, "queued_requests") == 15
    eventually(lambda: metric(server, "active_requests") == 0)


def test_a_worker_is_told_the_keys_name_and_no_client_can_choose_it(server, folder):
    post(server, CHAT, {"messages": HI, "max_tokens": 1}, "odd", **{USER_HEADER: "blue"})
    assert unquote((folder / "user").read_text()) == ODD_NAME


def test_only_a_request_that_could_be_served_loads_a_model(server):
    def status(key, path=CHAT, **fields):
        return post(server, path, {"messages": HI, "model": "spare"} | fields, key).status_code

    wide = {"messages": HI, "n": 8, "max_tokens": 1500, "ignore_eos": True}
    with ExitStack() as stack:
        before = len(records(server))
        for _ in range(4):  # the first is charged in advance, and leaves nothing for the others
            begin(stack, server, CHAT, wide, "metered")
        eventually(lambda: [r["status"] for r in records(server)[before:]].count(429) == 3)
        assert [status("metered"), status("metered", "/tokenize")] == [429, 429]
    with talking(server, "single", n=4):
        assert status("single") == 429
    malformed = [{"messages": []}, {"messages": [{}]}, {"temperature": "hot"}, {"n": 129}]
    assert {status("red", **fields) for fields in malformed} == {400}
    assert status("red", "/completion") == status("red", "/apply-template", messages=1) == 400
    assert states(server, "red")["spare"] == "stopped"


def test_bodies_are_charged_before_they_are_read_and_leave_room_for_others(server):
    with ExitStack() as stack:
        for _ in range(16):
            last = stack.enter_context(connected(server))
            last.request("POST", CHAT, headers={"Content-Length": 60 * MIB, "x-api-key": "red"})
            eventually(lambda: metric(server, "request_bytes") == 4 * 60 * MIB)
        refusal = last.getresponse()
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        bomb = brotli.compress(b" " * 60 * MIB, quality=1)
        headers = {"Content-Encoding": "br", "x-api-key": "red"}
        assert http.post(server.url + CHAT, content=bomb, headers=headers).status_code == 503
        assert chat(server, HI, "red").text
        assert chat(server, HI, "blue", padding="a" * 8 * MIB).text
    eventually(lambda: metric(server, "request_bytes") == 0)


def test_refused_bodies_are_not_kept(server):
    process = psutil.Process(server.process.pid)
    before, padding = process.memory_info().rss, b'{"padding": "%s"' % (b"a" * 20 * MIB)
    for ending in (b"", b"}", b', "messages": [{"role": "user", "content": ""}], "n": 0}') * 2:
        reply = http.post(server.url + CHAT, content=padding + ending, headers={"x-api-key": "red"})
        assert reply.status_code == 400
    eventually(lambda: process.memory_info().rss < before + 60 * MIB)


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/api/chat"])
def test_ten_thousand_messages_are_trimmed_while_another_key_is_served(server, path):
    many = [user("hello")] * 10_000
    body = {"input" if "responses" in path else "messages": many, "truncation": "auto"}
    body |= {"max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}
    with ExitStack() as stack:
        connection = begin(stack, server, path, body | {"stream": False, "truncate": True})
        assert chat(server, HI, "blue").text
        assert int(connection.getresponse().headers["X-Warmslot-Dropped-Messages"]) > 9000


def test_a_request_that_kills_workers_costs_one_more_and_its_neighbours_nothing(server, folder):
    before, killer = metric(server, "worker_restarts_total"), {"messages": HI, "dies": True}
    with ThreadPoolExecutor(2) as threads:
        beside = [threads.submit(chat, server, HI, key, waits=key) for key in ("red", "blue")]
        eventually(lambda: (folder / "red").exists() and (folder / "blue").exists())
        for _ in range(3):
            assert post(server, CHAT, killer, "red").json()["error"]["code"] == "killed_worker"
        assert all(reply.result().text for reply in beside)
    assert chat(server, HI, "red").text
    assert metric(server, "worker_restarts_total") == before + 2


def test_a_gateway_that_was_stalled_does_not_blame_its_worker(server):
    chat(server, HI, "red")
    [worker] = server.children
    worker.suspend()
    time.sleep(0.3)  # so that a check is under way
    server.process.send_signal(signal.SIGSTOP)
    time.sleep(SILENCE_SECONDS + 0.2)
    server.process.send_signal(signal.SIGCONT)
    http.get(server.url + "/health")
    worker.resume()
    assert chat(server, HI, "red").text and server.children == [worker]


SCORE = {"token": "a", "logprob": -1.5, "bytes": [97]}
SCORES = [SCORE | {"top_logprobs": [SCORE] * 256}] * 1600


def upstream_routes():
    choice = {"message": {"content": "a"}, "logprobs": {"content": SCORES}}
    usage = {"prompt_tokens": 5, "completion_tokens": 1600}
    large = json.dumps({"choices": [choice], "usage": usage}).encode()

    async def answer(request):
        if (await request.json()).get("logprobs"):
            return web.Response(body=large, content_type="application/json")
        return web.json_response({"choices": [{"message": {"content": "a"}}], "usage": usage})

    async def models(_):
        return web.json_response({"data": [{"id": "wordy"}]})

    return [web.post(CHAT, answer), web.get("/v1/models", models)]


def test_a_large_reply_is_passed_on_without_being_parsed():
    asked = {"messages": HI, "input": "Hi", "logprobs": True, "top_logprobs": 256, "stream": False}
    with fake_server(upstream_routes()) as upstream, gateway("--upstream", upstream.url) as server:
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        for path in (CHAT, "/v1/responses", "/api/chat"):
            with ExitStack() as stack:
                reply = begin(stack, server, path, asked | {"store": False}).getresponse()
                assert chat(server, HI).text  # while the large one is unread
                held, grown = metric(server, "request_bytes"), process.memory_info().rss - before
                data = reply.read()
            assert data.count(b'"logprob"') == 1600 * 257
            assert len(data) < held < 2 * len(data) and grown < 3 * len(data)
        assert json.loads(data)["logprobs"] == SCORES
        assert records(server)[1]["generated_tokens"] == 1600


def test_output_that_nobody_reads_holds_up_no_request_and_is_whole_at_the_end():
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    os.write(writing, b"\n" * 4096)
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def is_healthy():
        with suppress(httpx.ConnectError):
            return http.get(url + "/health").is_success

    with fake_server(upstream_routes()) as upstream, os.fdopen(reading) as reader:
        command = ["-m", "gateway", "serve", "--port", str(port), "--upstream", upstream.url]
        process = subprocess.Popen([sys.executable, *command], stdout=writing, stderr=writing)
        os.close(writing)
        try:
            eventually(is_healthy)
            assert all(http.post(url + CHAT, json={"messages": HI}).is_success for _ in range(50))
            assert 'dropped_log_lines_total{stream="stdout"} 0' in http.get(url + "/metrics").text
            process.terminate()
            assert sum(line.startswith('{"id"') for line in reader) == 50
        finally:
            process.kill()
            process.wait()
