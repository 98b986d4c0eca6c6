"""The gateway against sglang-router, each in front of the same two llama-servers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from bench import replay, servers, tools
from bench.servers import Server
from bench.workloads import OURS, Contender, Setup, race, tokens_and_seconds
from engine import machine

ROUTER = "sglang-router"
WORKLOADS = (replay.team, replay.agents, replay.documents, replay.dialogues, replay.private)


@contextmanager
def fronted(setup: Setup, front: str) -> Iterator[Server]:
    threads = max(1, machine.usable_cores() // 2)
    with tempfile.TemporaryDirectory() as files:
        flags = ("-np", 4, "-t", threads, "--slot-save-path", files)
        with setup.llama_server(*flags) as first, setup.llama_server(*flags) as second:
            urls = (first.url, second.url)
            ours = ("--upstream", urls[0], "--upstream", urls[1])
            with setup.warmslot(*ours) if front == OURS else _router(urls) as server:
                server.tokenizer_url = first.url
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
