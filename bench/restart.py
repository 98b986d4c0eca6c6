"""The first token of a 4,000-token conversation, after its server has been restarted."""

import asyncio
from collections.abc import Iterator
from statistics import median

import aiohttp

from bench import replay
from bench.servers import Server
from bench.workloads import RUNS, Setup


async def first_token_after_restart(server: Server, seed: int) -> float:
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(connector=connector) as http:
        traffic = replay.Traffic(http, [server.url], seed, 1.0)
        history = replay.system(traffic.prose(4000))
        await traffic.turn(history, traffic.prose(20), 24)
        server.stop()
        server.start()
        await traffic.turn(history, "Go on.", 4)
    return traffic.exchanges[-1].arrivals[0] - traffic.exchanges[-1].started


def table(setup: Setup) -> Iterator[str]:
    ours, theirs = [], []
    for seed, _ in RUNS[: setup.runs]:
        with setup.warmslot() as server:
            ours.append(asyncio.run(first_token_after_restart(server, seed)))
        with setup.llama_server() as server:
            theirs.append(asyncio.run(first_token_after_restart(server, seed)))
    ratio = median(peer / own for own, peer in zip(ours, theirs, strict=True))
    yield "| Warmslot | llama-server | Sooner by |"
    yield "| --- " * 3 + "|"
    yield f"| {median(ours):.2f} s | {median(theirs):.2f} s | {ratio:.0f}x |"
