"""A worker process, spoken to as the gateway speaks to it."""

import json
import random
import string
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

from bench.servers import patched
from engine.protocol.settings import WorkerSettings
from tests.support.servers import eventually, gateway, post, user

MIB = 2**20
CHAT = "/v1/chat/completions"
SCORED = {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 256, "ignore_eos": True}
# Ten looks a second, and a decode thread that hangs at a request for 777 tokens.
HANGING = """
import sys
if sys.orig_argv[-1] == "engine":
    import threading
    from engine.core import EngineCore
    from engine.server import upkeep
    from engine.worker import watchdog
    upkeep.LOOK_SECONDS, watchdog.BLOCKED_LOOKS, add = 0.1, 15, EngineCore.add
    def hanging(core, task):
        if task.job.max_tokens == 777:
            threading.Event().wait()
        add(core, task)
    EngineCore.add = hanging
"""


@pytest.fixture(scope="module")
def worker(models):
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"ctx": 2048, "kv_tokens": 4096, "slots": 8, "cache_ram": 0, "cache_disk": 0}
        settings = WorkerSettings(
            model=models["full"],
            name="tiny",
            cache_dir=folder,
            socket=Path(folder, "socket"),
            threads=1,
            spare_memory=4096 * MIB,
            **sizes,
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-m", "engine"], **pipes) as process:
            print(settings.model_dump_json(), file=process.stdin, flush=True)
            assert process.stdout.readline() == "ready\n"
            transport = httpx.HTTPTransport(uds=str(settings.socket))
            with httpx.Client(transport=transport, base_url="http://worker", timeout=60) as client:
                client.resident = lambda: psutil.Process(process.pid).memory_info().rss
                yield client


@contextmanager
def streaming(worker, body, **headers):
    with worker.stream("POST", CHAT, json=body, headers=headers) as response:
        assert response.status_code == 200
        yield response


def test_a_large_answer_is_made_only_as_it_is_read(worker):
    before = worker.resident()
    with streaming(worker, SCORED | {"n": 32, "max_tokens": 400}) as response:
        parts = response.iter_raw()
        assert next(parts).startswith(b'{"id":"chatcmpl-')
        assert worker.post(CHAT, json={"messages": [user("Hi")], "max_tokens": 1}).is_success
        assert worker.resident() - before < 100 * MIB  # the answer has twice that


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/completion"])
def test_an_answer_in_many_parts_is_what_a_stream_says(worker, path):
    body = SCORED | {"prompt": "Hi", "n": 2, "max_tokens": 20, "temperature": 0}
    whole = worker.post(path, json=body)
    assert len(whole.content) > 2**19
    if path == "/completion":
        scores = [choice["completion_probabilities"] for choice in whole.json()]
    else:
        scores = [choice["logprobs"]["content"] for choice in whole.json()["choices"]]
    assert [[len(score["top_logprobs"]) for score in one] for one in scores] == [[256] * 20] * 2
    lines = worker.post(path, json=body | {"n": 1, "stream": True}).text.split("\n\n")
    chunks = (json.loads(line[6:]) for line in lines if '"top_logprobs":[{' in line)
    streamed = [
        (chunk.get("completion_probabilities") or chunk["choices"][0]["logprobs"]["content"])[0]
        for chunk in chunks
    ]
    assert [score["id"] for score in streamed] == [score["id"] for score in scores[1]]


def test_more_log_probabilities_than_can_be_held_must_be_streamed(worker):
    body = SCORED | {"n": 128, "max_tokens": 257}
    refused = worker.post(CHAT, json=body)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "top_logprobs")
    with streaming(worker, body | {"stream": True}) as response:
        assert next(response.iter_lines()).startswith("data: {")


def test_a_text_too_long_to_tokenize_is_refused(worker):
    refused = worker.post("/tokenize", json={"content": "a" * (16 * MIB + 1)})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "content")


def test_a_key_does_not_wait_behind_its_team(worker):
    body = {"messages": [user("Hi")], "ignore_eos": True, "max_tokens": 1}
    team = {"X-Warmslot-Scope": "team"}
    heavy = body | {"n": 128, "max_tokens": 400, "stream": True}

    def generated():
        return worker.get("/statistics").json()["generated"]

    before = generated()
    with streaming(worker, heavy, **team, **{"X-Warmslot-User": "heavy"}):
        eventually(lambda: generated() > before + 8)
        assert worker.post(CHAT, json=body, headers=team | {"X-Warmslot-User": "other"}).is_success
        assert generated() - before < 100 * 400


def test_large_messages_are_not_kept(worker):
    """Unbounded, these would take 160 MiB. One emoji widens a whole string."""
    text = "😀" + "".join(random.Random(0).choices(string.ascii_letters, k=250_000))
    before = worker.resident()

    def send(number):
        body = {"messages": [user(f"{number} {text}")]}
        return worker.post(CHAT if number % 2 else "/prompt-tokens", json=body).status_code

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(send, range(80))) == [200, 400] * 40
    eventually(lambda: worker.resident() - before < 110 * MIB)


def test_a_worker_is_replaced_when_it_hangs_and_not_when_it_was_stopped(models):
    body = {"messages": [user("Hi")], "max_tokens": 1500, "ignore_eos": True}
    with (
        patched(HANGING),
        gateway("--model", models["full"], "--ctx", 2048) as server,
        ThreadPoolExecutor(1) as thread,
    ):
        assert post(server, CHAT, body | {"max_tokens": 1}).is_success
        [first] = server.children
        answer = thread.submit(post, server, CHAT, body)
        eventually(lambda: answer.done() or '"is_processing":true' in server.get("/slots"))
        first.suspend()
        time.sleep(2)
        first.resume()
        assert answer.result().is_success and server.children == [first]

        with httpx.Client(trust_env=False, timeout=1) as client, pytest.raises(httpx.ReadTimeout):
            client.post(server.url + CHAT, json=body | {"max_tokens": 777})
        eventually(lambda: first not in server.children)
        assert post(server, CHAT, body | {"max_tokens": 1}).is_success
