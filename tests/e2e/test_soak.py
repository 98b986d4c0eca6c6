"""A bad week in a few seconds. For the long run, set `SOAK_SECONDS=1200` and pass `-s`."""

import asyncio
import json
import os
import random
import signal
import socket
import time
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import psutil
import pytest
from redis import Redis

from tests.support.servers import chat, eventually, gateway, http, llama_server, post, user
from tests.support.soak import UPSTREAMS_ONLY, Traffic

SECONDS = int(os.environ.get("SOAK_SECONDS", 20))
IS_LONG = SECONDS >= 600
KEYS = """
[[keys]]
name = "red"
key = "red"
team = "red"
admin = true
[[keys]]
name = "blue"
key = "blue"
max_concurrent = 50
[[keys]]
name = "heavy"
key = "heavy"
"""


class Faults:
    """Each method but `inflict` does one kind of harm, and undoes what a person would."""

    def __init__(self, gateways, upstreams, redis, cache):
        self.done = Counter()
        self.memory = {"gateways": [], "worker": []}
        self.spared = gateways[-1].children[0]
        """It is never killed, so that a leak would show."""
        self._chance = random.Random(1)
        self._gateways, self._upstreams, self._redis, self._cache = (
            gateways,
            upstreams,
            redis,
            cache,
        )

    def inflict(self):
        faults = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline:
            for fault in self._chance.sample(faults, len(faults)):
                time.sleep(self._chance.uniform(0, 10 if IS_LONG else 1))
                gateways = [psutil.Process(one.process.pid) for one in self._gateways]
                for name, processes in (("gateways", gateways), ("worker", [self.spared])):
                    self.memory[name].append(max(one.memory_info().rss for one in processes))
                with suppress(psutil.NoSuchProcess):  # the gateway kills a worker that stays frozen
                    fault()
                self.done[fault.__name__] += 1

    def do_kill_a_worker(self):
        self._worker().kill()

    def do_freeze_a_worker(self):
        self._freeze(self._worker())

    def do_kill_an_upstream(self):
        self._restart(self._chance.choice(self._upstreams))

    def do_freeze_an_upstream(self):
        self._freeze(self._chance.choice(self._upstreams).process)

    def do_kill_redis(self):
        self._restart(self._redis)

    def do_freeze_redis(self):
        self._freeze(self._redis.process)

    def do_fill_the_disk(self):
        worker = self._worker()
        usual = worker.rlimit(psutil.RLIMIT_FSIZE)
        worker.rlimit(psutil.RLIMIT_FSIZE, (1000, usual[1]))
        time.sleep(1)
        worker.rlimit(psutil.RLIMIT_FSIZE, usual)

    def do_damage_the_cache(self):
        for file in sorted(self._cache.glob("kv-v1/*")):
            with suppress(FileNotFoundError), file.open("r+b") as stream:
                stream.seek(self._chance.randrange(20_000))
                stream.write(self._chance.randbytes(self._chance.choice([0, 1, 500])))

    def do_stall_a_reader(self):
        body = json.dumps({"prompt": "Hi", "stream": True, "n_predict": 300, "n_probs": 200})
        head = "POST /completion HTTP/1.1\r\nHost: localhost\r\nx-api-key: blue\r\n"
        with socket.create_connection(
            ("127.0.0.1", self._chance.choice(self._gateways).port)
        ) as reader:
            reader.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            time.sleep(1)

    def _worker(self):
        return eventually(lambda: self._gateways[0].children)[0]

    def _freeze(self, process):
        process.send_signal(signal.SIGSTOP)
        # The longer pause is past the point where the gateway gives a server up.
        time.sleep(self._chance.choice([1, 3, 14]) if IS_LONG else 1)
        process.send_signal(signal.SIGCONT)

    def _restart(self, server):
        server.kill()
        time.sleep(self._chance.random())
        server.start()


def leftovers(server):
    slots = json.loads(server.get("/slots", "red"))
    return {
        "busy slots": sum(slot["is_processing"] for slot in slots),
        "health": json.loads(server.get("/health"))["status"],
        "children": len(server.children),
        **{
            n: server.metric(f"warmslot_{n}", "red") for n in ("active_requests", "queued_requests")
        },
    }


@pytest.mark.timeout(SECONDS + 400)
async def test_no_wrong_answer_hang_or_leak(models, redis, config, tmp_path):
    (files := tmp_path / "slots").mkdir()
    with ExitStack() as stack:
        # With flash attention, this build's own noise exceeds the tolerance even when it is cold.
        exact = ("-fa", "off")
        flags = ("-np", 2, "-c", 4096, "--cache-ram", 64, "--slot-save-path", files, *exact)
        beside, shared, reserved = upstreams = [
            stack.enter_context(llama_server(models["full"], *flags, "--alias", name))
            for name in ("full", UPSTREAMS_ONLY, UPSTREAMS_ONLY)
        ]
        listed = f'upstream = ["{beside.url}", "{shared.url}", '
        listed += f'{{url = "{reserved.url}", team = "red"}}]\ndefault_model = "full"'
        small = (
            "--kv-tokens",
            2048,
            "--slots",
            4,
            "--cache-ram",
            2,
            "--cache-disk",
            16,
            "--cache-dir",
            tmp_path,
        )
        flags = ("--model", models["full"], *small, "--redis", redis.url, *config(listed + KEYS))
        gateways = [stack.enter_context(gateway(*flags)) for _ in "ab"]
        at_rest = [(leftovers(one), *holdings(one)) for one in gateways]

        traffic, until = Traffic(gateways, ["red", "blue"], models["full"]), asyncio.Event()
        faults = Faults(gateways, upstreams, redis, tmp_path)
        async with asyncio.TaskGroup() as clients:
            for seed in range(6):
                clients.create_task(traffic.converse(seed, until))
            clients.create_task(traffic.be_heavy(until))
            await asyncio.to_thread(faults.inflict)
            until.set()

        for one, (idle, tasks, files_open) in zip(gateways, at_rest, strict=True):
            eventually(lambda one=one, idle=idle: leftovers(one) == idle, seconds=60)
            # A huge body that is waiting its turn ends only then, though its client has left.
            eventually(partial(holds_at_most, one, tasks + 3, files_open + 20))
            assert chat(one, [user("Still there?")], "blue").text
        assert faults.spared.is_running()
        store = Redis(port=redis.port)
        eventually(
            lambda: (
                not any(
                    json.loads(v)["count"]
                    for k in store.scan_iter("*:lease:*")
                    for v in store.hvals(k)
                )
            )
        )
        workers = [worker for one in gateways for worker in one.children]

    assert not any(worker.is_running() for worker in workers)
    assert not list(tmp_path.glob("kv-v1/unfinished*"))
    outcomes, backends = traffic.outcomes, traffic.backends
    megabytes = {name: by_thirds(samples) for name, samples in faults.memory.items()}
    print(outcomes, f"{faults.done.total()} faults", backends, traffic.heavy, megabytes)
    # A stream that has waited long was sent its headers before it had a backend.
    assert len(backends.keys() - {None}) == 4 or not IS_LONG
    assert 0 < backends["worker-0"] <= backends.total() * (2 / 3 if IS_LONG else 0.9)
    assert outcomes["correct"] > 10 * outcomes["error"] and outcomes["cancelled"]
    assert traffic.heavy and traffic.heavy.keys() <= {200, 400, 413, 429, 502, 503}
    for _, second, third in megabytes.values():
        assert third <= (1.1 * second if IS_LONG else second + 200)


def by_thirds(samples):
    """The least MB in each third of the run, since heavy requests come and go."""
    return [round(min(third) / 1e6) for third in np.array_split(samples, 3)]


def holds_at_most(server, *limits):
    return all(held <= most for held, most in zip(holdings(server), limits, strict=True))


def holdings(server):
    return server.metric("warmslot_tasks", "red"), psutil.Process(server.process.pid).num_fds()


def test_a_request_waits_for_a_dead_workers_restart(models):
    with gateway("--model", models["full"]) as server:
        server.children[0].kill()
        assert chat(server, [user("Hi")]).text
        assert json.loads(server.get("/health"))["workers"]["worker-0"]["restarts"] == 1


def test_a_worker_that_keeps_dying_backs_off_and_shows_in_health(models, tmp_path):
    (model := tmp_path / "model.gguf").write_bytes(models["full"].read_bytes())
    with gateway("--model", model) as server:
        model.rename(tmp_path / "gone")
        server.children[0].kill()
        assert post(server, "/completion", {"prompt": "Hi"}).status_code == 503
        health = http.get(server.url + "/health")
        assert (health.status_code, health.json()["workers"]["worker-0"]["state"]) == (
            503,
            "restarting",
        )
        eventually(lambda: "restarting in 0.5 s" in server.output)

        (tmp_path / "gone").rename(model)
        eventually(lambda: http.get(server.url + "/health").status_code == 200)
