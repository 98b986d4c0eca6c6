"""The first token of a 4,000-token conversation, after a restart and after a swap of models."""

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import median

import aiohttp

from bench import replay, servers
from bench.servers import Server
from bench.workloads import RUNS, Setup

Interruption = Callable[[Server, replay.Traffic], Awaitable[None]]
Start = Callable[[], AbstractContextManager[Server]]
NAMES = ("first", "second")
CONTEXT = 8192


async def first_token_after(interrupt: Interruption, server: Server, seed: int) -> float:
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http:
        traffic = replay.Traffic(http, [server.url], seed, 1.0, model=NAMES[0])
        history = replay.system(traffic.prose(4000))
        await traffic.turn(history, traffic.prose(20), 24)
        await interrupt(server, traffic)
        await traffic.turn(history, "Go on.", 4)
    return traffic.exchanges[-1].arrivals[0] - traffic.exchanges[-1].started


async def _restart(server: Server, _: replay.Traffic) -> None:
    server.stop()
    server.start()


async def _use_the_other_model(_: Server, traffic: replay.Traffic) -> None:
    traffic.model = NAMES[1]
    await traffic.turn([], traffic.prose(20), 24)
    traffic.model = NAMES[0]


def table(setup: Setup) -> Iterator[str]:
    return _compare(setup, _restart, {"Engine": setup.warmslot}, {"defaults": setup.llama_server})


def swap_table(setup: Setup) -> Iterator[str]:
    """The time includes unloading the other model and loading this one."""

    @contextmanager
    def gateway(**keys: str) -> Iterator[Server]:
        own = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder, "warmslot.toml")
            config.write_text("".join(f'[[model]]\nname = "{name}"\n{own}' for name in NAMES))
            flags = ("--config", config, "--cache-dir", folder, "--models-max", 1)
            with servers.warmslot(*flags) as server:
                yield server

    @contextmanager
    def router(*flags: object) -> Iterator[Server]:
        with tempfile.TemporaryDirectory() as folder:
            for name in NAMES:
                Path(folder, f"{name}.gguf").symlink_to(setup.model)
            port = servers.free_port()
            command = [setup.peer, "--models-dir", folder, "--models-max", 1, "--port", port]
            with Server([*command, "-c", CONTEXT, *flags], port, servers.is_healthy) as server:
                yield server

    ours: dict[str, Start] = {
        "Engine": lambda: gateway(source=str(setup.model), kv_tokens=str(CONTEXT)),
        "Engine, with its default pool": lambda: gateway(source=str(setup.model)),
        "`command`": lambda: gateway(command=f"'{setup.peer}' -m '{setup.model}' -c {CONTEXT}"),
    }
    peers: dict[str, Start] = {"defaults": router, "-fa off": lambda: router("-fa", "off")}
    return _compare(setup, _use_the_other_model, ours, peers)


def _compare(
    setup: Setup, interrupt: Interruption, ours: dict[str, Start], peers: dict[str, Start]
) -> Iterator[str]:
    def seconds(start: Start, seed: int) -> float:
        with start() as server:
            return asyncio.run(first_token_after(interrupt, server, seed))

    runs = [
        {name: seconds(start, seed) for name, start in (ours | peers).items()}
        for seed, _ in RUNS[: setup.runs]
    ]
    best = [min(run[name] for name in peers) for run in runs]
    yield "| Warmslot | First token | llama-server's best | Sooner by |"
    yield "| --- " * 4 + "|"
    for name in ours:
        own = [run[name] for run in runs]
        ratio = median(peer / one for one, peer in zip(own, best, strict=True))
        yield f"| {name} | {median(own):.2f} s | {median(best):.2f} s | {ratio:.1f}x |"
