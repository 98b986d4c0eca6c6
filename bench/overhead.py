"""The gateway's own cost, in front of an upstream that answers at once."""

import asyncio
import itertools
import os
import random
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from timeit import timeit

import aiohttp
import orjson
import psutil
import uvloop

from bench import replay, servers
from bench.servers import Server
from bench.workloads import Setup
from engine.protocol.blocks import BlockHash
from engine.protocol.errors import Json
from engine.protocol.events import CacheEvent
from gateway.state.index import Index, RemoteMatches

CHAT = "/v1/chat/completions"
DIALECTS: dict[str, tuple[str, str, Json]] = {
    "OpenAI": (CHAT, "messages", {"max_tokens": 1}),
    "Responses": ("/v1/responses", "input", {"max_output_tokens": 1}),
    "Anthropic": ("/v1/messages", "messages", {"max_tokens": 1}),
    "Ollama": ("/api/chat", "messages", {"options": {"num_predict": 1}}),
}
TURNS = 60
TOKENS_PER_MESSAGE = 250
STREAMS, EVENTS_PER_STREAM, EVENT_GAP = 1000, 100, 0.09


async def timed(http: aiohttp.ClientSession, url: str, body: Json) -> float:
    data = orjson.dumps(body | {"model": "instant", "stream": True})
    started = time.perf_counter()
    async with http.post(url, data=data, raise_for_status=True) as response:
        await response.read()
    return time.perf_counter() - started


async def added_milliseconds(gateway: Server, upstream: Server, dialect: str, tokens: int) -> float:
    """Each request is a new turn of a conversation that the gateway has seen."""
    path, key, limit = DIALECTS[dialect]
    async with aiohttp.ClientSession() as http:
        traffic = replay.Traffic(http, [], seed=tokens, scale=1.0)
        roles = itertools.cycle(("user", "assistant"))
        count = tokens // TOKENS_PER_MESSAGE | 1
        messages = [
            {"role": next(roles), "content": traffic.prose(TOKENS_PER_MESSAGE)}
            for _ in range(count)
        ]
        added = []
        for turn in range(TURNS):
            messages += [{"role": next(roles), "content": f"Step {turn}"} for _ in range(2)]
            direct = await timed(http, upstream.url + CHAT, {"messages": messages, "max_tokens": 1})
            added.append(await timed(http, gateway.url + path, {key: messages} | limit) - direct)
            await asyncio.sleep(0.003)
    return median(added) * 1000


async def arrivals(
    http: aiohttp.ClientSession, server: Server, events: int, gap: float
) -> list[float]:
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": events, "gap": gap}
    async with http.post(
        server.url + CHAT, json=body | {"stream": True}, raise_for_status=True
    ) as reply:
        return [
            time.perf_counter()
            async for data in reply.content.iter_any()
            for _ in range(data.count(b"word"))
        ]


async def many_streams(gateway: Server) -> str:
    process = psutil.Process(gateway.process.pid)

    async def later(delay: float) -> list[float]:
        await asyncio.sleep(delay)
        return await arrivals(http, gateway, EVENTS_PER_STREAM, EVENT_GAP)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        streams = asyncio.gather(*(later(2 * n / STREAMS) for n in range(STREAMS)))
        await asyncio.sleep(3)
        start, cpu_before = time.perf_counter(), sum(process.cpu_times()[:2])
        await asyncio.sleep(5)
        end, cpu = time.perf_counter(), sum(process.cpu_times()[:2]) - cpu_before
        memory = process.memory_info().rss
        events = sum(start <= arrival < end for stream in await streams for arrival in stream)
    seconds = end - start
    rate, share = events / seconds, cpu / seconds
    return f"{rate:,.0f} events a second, on {share:.0%} of a core, in {memory / 1e6:.0f} MB"


async def delay_by_a_megabyte(gateway: Server) -> float:
    """The median, over five cold prompts, of the longest pause in a stream that ticks each 1 ms."""
    pauses = []
    async with aiohttp.ClientSession() as http:
        for seed in range(5):
            body = {
                "messages": [
                    {"role": "user", "content": random.Random(seed).randbytes(2**19).hex()}
                ]
            }
            stream = asyncio.create_task(arrivals(http, gateway, 400, 0.001))
            await asyncio.sleep(0.1)
            await timed(http, gateway.url + CHAT, body | {"max_tokens": 1})
            pauses.append(
                max(later - earlier for earlier, later in itertools.pairwise(await stream))
            )
    return median(pauses) * 1000


def lookup_microseconds(blocks: int) -> float:
    index, held = Index(), [BlockHash(os.urandom(16)) for _ in range(blocks)]
    index.change("worker", CacheEvent("disk", "hold", held))
    prompt = held[:400] + [BlockHash(os.urandom(16)) for _ in range(70)]
    return timeit(lambda: index.match(prompt, ["worker"], RemoteMatches()), number=10_000) * 100


def table(_: Setup) -> Iterator[str]:
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (8192, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    port = servers.free_port()
    with ExitStack() as stack:
        upstream = stack.enter_context(
            Server([sys.executable, "-m", "bench.instant", port], port, servers.is_healthy)
        )
        redis = stack.enter_context(servers.redis())
        plain, shared = (
            stack.enter_context(servers.warmslot("--upstream", upstream.url, *flags))
            for flags in ((), ("--redis", redis.url))
        )
        yield "| Added to a warm request | 2,000 tokens | with Redis | 30,000 tokens | with Redis |"
        yield "| --- " * 5 + "|"
        for dialect in DIALECTS:
            cases = itertools.product((2000, 30_000), (plain, shared))
            times = (
                uvloop.run(added_milliseconds(one, upstream, dialect, size)) for size, one in cases
            )
            yield f"| {dialect} | {' | '.join(f'{added:.1f} ms' for added in times)} |"
        yield ""
        yield f"- {STREAMS:,} open streams: {uvloop.run(many_streams(plain))}."
        delay = uvloop.run(delay_by_a_megabyte(plain))
        yield f"- A 1 MB prompt delays another stream by {delay:.0f} ms."
    small, large = map(lookup_microseconds, (1000, 1_000_000))
    yield f"- A lookup takes {small:.1f} µs among 1,000 blocks, and {large:.1f} µs among a million."
