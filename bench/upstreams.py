"""The gateway against sglang-router, each in front of the same two llama-servers.

The gateway has a key for each of a team's ten people, and an admin key. The admin has asked each
server one question, so the two scopes are being kept apart throughout.
"""

import json
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench import replay, servers, tools
from bench.servers import Server
from bench.workloads import OURS, Contender, Setup, race, tokens_and_seconds
from engine.protocol import machine

ROUTER = "sglang-router"
PEOPLE = [f"person-{number}" for number in range(10)]
KEYS = '[[keys]]\nname = "admin"\nkey = "admin"\nadmin = true\n' + "".join(
    f'[[keys]]\nname = "{name}"\nkey = "{name}"\nteam = "team"\n' for name in PEOPLE
)
WORKLOADS = (replay.team, replay.agents, replay.documents, replay.dialogues, replay.private)


@contextmanager
def fronted(setup: Setup, front: str) -> Iterator[Server]:
    threads = max(1, machine.usable_cores() // 2)
    with tempfile.TemporaryDirectory() as files:
        flags = ("-np", 4, "-t", threads, "--slot-save-path", files)
        with setup.llama_server(*flags) as first, setup.llama_server(*flags) as second:
            urls = (first.url, second.url)
            with _gateway(setup, urls) if front == OURS else _router(urls) as server:
                server.tokenizer_url = first.url
                yield server


@contextmanager
def _gateway(setup: Setup, urls: tuple[str, str]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder) / "warmslot.toml").write_text(KEYS)
        flags = ("--upstream", urls[0], "--upstream", urls[1], "--config", config)
        with setup.warmslot(*flags) as server:
            question = json.dumps({"messages": [{"role": "user", "content": "Hello"}]}).encode()
            asking = urllib.request.Request(f"{server.url}/warm", question, replay.bearer("admin"))
            urllib.request.urlopen(asking).close()
            server.keys = PEOPLE
            yield server


def _router(urls: tuple[str, ...]) -> Server:
    port = servers.free_port()
    listeners = ("--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1")
    policy = ("--policy", "cache_aware", "--balance-abs-threshold", 1)
    flags = (*listeners, "--prometheus-port", servers.free_port(), *policy, "--worker-urls", *urls)

    def has_workers(server: Server) -> bool:
        return all(url in server.get("/workers") for url in urls) and bool(server.get("/readiness"))

    return Server([*tools.sglang_router(), *flags], port, has_workers)


def table(setup: Setup) -> Iterator[str]:
    contenders: dict[str, Contender] = {n: partial(fronted, setup, n) for n in (OURS, ROUTER)}
    yield "| Workload | Ideal tokens | Warmslot | sglang-router | Overall | First token |"
    yield "| --- " * 6 + "|"
    for workload in WORKLOADS:
        found = race(workload, contenders, setup.runs)
        cells = [
            f"`{workload.__name__}`",
            f"{found.median(OURS, 'ideal'):,.0f}",
            *(tokens_and_seconds(found, name) for name in contenders),
            *(f"{found.ratio(figure):.2f}x" for figure in ("wall", "ttft_mean")),
        ]
        yield f"| {' | '.join(cells)} |"
