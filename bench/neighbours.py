"""One key's first token, while another sends the heaviest requests that the limits allow."""

import asyncio
import itertools
import random
import sqlite3
import string
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import orjson

from bench import replay, servers
from bench.servers import Server
from bench.workloads import RUNS, Setup
from engine.protocol.errors import Json
from engine.protocol.settings import DISK_FOLDER

CHAT = "/v1/chat/completions"
FRESH = "@@@@@@@@"  # becomes another number in each request, so that no cache has seen it
KEYS = "".join(f'[[keys]]\nname = "{name}"\nkey = "{name}"\n' for name in ("heavy", "quiet"))
SAMPLES, PAUSE_SECONDS, HEAD_START_SECONDS, GIVE_UP_SECONDS = 12, 0.3, 1.5, 45
LINES_TO_FILL_A_PIPE = 400
PIECE_BYTES = 2**18


class Neighbour(NamedTuple):
    body: Callable[[], Json]
    at_once: int = 1
    path: str = CHAT

    async def run(self, http: aiohttp.ClientSession, url: str, statuses: Counter[int]) -> None:
        """Until it is cancelled."""
        encoded = await asyncio.to_thread(lambda: orjson.dumps(self.body()))
        start, whole = encoded.index(FRESH.encode()), memoryview(encoded)
        length = {"Content-Length": str(len(encoded))}

        async def body() -> AsyncIterator[bytes]:
            """In pieces, since copying 60 MB would hold up the quiet key's client too."""
            yield b"%s%08d" % (whole[:start], random.randrange(10**8))
            for offset in range(start + len(FRESH), len(whole), PIECE_BYTES):
                yield bytes(whole[offset : offset + PIECE_BYTES])
                await asyncio.sleep(0)

        async def keep_sending() -> None:
            while True:
                with suppress(aiohttp.ClientError):  # refused before it had all been sent
                    async with http.post(url + self.path, data=body(), headers=length) as reply:
                        statuses[reply.status] += 1
                        async for _ in reply.content.iter_any():
                            pass
                        await asyncio.sleep(float(reply.headers.get("Retry-After", 0)))

        await asyncio.gather(*(keep_sending() for _ in range(self.at_once)))


def _words(count: int) -> list[str]:
    chance = random.Random(count)
    return ["".join(chance.choices(string.ascii_lowercase, k=7)) for _ in range(count)]


def _chat(text: str = "Tell me a story.", **fields: object) -> Json:
    messages = [{"role": "user", "content": f"{FRESH} {text}"}]
    return {"messages": messages, "max_tokens": 200, "ignore_eos": True} | fields


def _long_history() -> Json:
    messages = [{"role": "user", "content": word} for word in [*_words(9999), FRESH]]
    return _chat(messages=messages, truncation="auto", max_tokens=8)


def _word_list() -> Json:
    choices = " | ".join(f'"{word}"' for word in _words(15_000))
    return _chat(grammar=f'root ::= (w " ")+\nw ::= {choices}')


ORDINARY = Neighbour(lambda: _chat("Once upon a time. " * 120, stream=True), at_once=4)
AMBIGUOUS = 'root ::= (w " "?){1,100} "."\nw ::= [a-zA-Z]{1,19}'
HEAVY = {
    "16 requests with `n=128`": Neighbour(lambda: _chat(n=128), 16),
    "`n=32`, 400 tokens, `top_logprobs=256`": Neighbour(
        lambda: _chat(n=32, max_tokens=400, logprobs=True, top_logprobs=256)
    ),
    "4 histories of 10,000 messages, trimmed": Neighbour(_long_history, 4),
    "A GBNF list of 15,000 words": Neighbour(_word_list),
    "An ambiguous GBNF": Neighbour(lambda: _chat(grammar=AMBIGUOUS, ignore_eos=False)),
    "4 messages of 250 KB, counted": Neighbour(
        lambda: _chat(" ".join(_words(31_000))), 4, f"{CHAT}/input_tokens"
    ),
    "16 bodies of 60 MB": Neighbour(lambda: _chat("many words " * 5_450_000), 16),
}


def session(key: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers=replay.bearer(key) | {"Content-Type": "application/json"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
    )


async def first_tokens(server: Server, neighbour: Neighbour, seed: int) -> list[float]:
    async with session("heavy") as heavy, session("quiet") as quiet:
        noise = asyncio.create_task(neighbour.run(heavy, server.url, Counter()))
        await asyncio.sleep(HEAD_START_SECONDS)
        traffic = replay.Traffic(quiet, [server.url], seed, 1.0)
        try:
            for _ in range(SAMPLES):
                await asyncio.wait_for(traffic.turn([], traffic.prose(20), 1), GIVE_UP_SECONDS)
                await asyncio.sleep(PAUSE_SECONDS)
        except TimeoutError:
            return [GIVE_UP_SECONDS]
        finally:
            noise.cancel()
    return [exchange.arrivals[0] - exchange.started for exchange in traffic.exchanges]


async def _fill_the_log(server: Server) -> None:
    async with session("heavy") as http, asyncio.timeout(GIVE_UP_SECONDS):
        for _ in range(LINES_TO_FILL_A_PIPE):
            async with http.post(server.url + CHAT, data=b"{}") as reply:
                await reply.read()


def _one_run(setup: Setup, seed: int) -> dict[str, list[float]]:
    """Each neighbour meets a fresh gateway."""
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "keys.toml")).write_text(KEYS)
        caches = (Path(folder, str(number)) for number in itertools.count())

        def start(cache: Path, *wrapper: str) -> Server:
            port = servers.free_port()
            flags = ("--model", setup.model, "--config", config, "--cache-dir", cache)
            command = [*wrapper, sys.executable, "-m", "gateway", "serve", "--port", port, *flags]
            return Server(command, port, servers.is_healthy)

        seconds = {}
        for name, neighbour in ({"An ordinary busy key": ORDINARY} | HEAVY).items():
            with start(next(caches)) as server:
                seconds[name] = asyncio.run(first_tokens(server, neighbour, seed))
        unread = "import os, sys; pipe = os.pipe(); os.set_inheritable(pipe[0], True); "
        unread += "os.dup2(pipe[1], 1); os.execv(sys.argv[1], sys.argv[1:])"
        with start(next(caches), sys.executable, "-c", unread) as server:
            asyncio.run(_fill_the_log(server))
            name = "The ordinary key, and a log that nobody reads"
            seconds[name] = asyncio.run(first_tokens(server, ORDINARY, seed))
        with start(cache := next(caches)) as server:
            [catalog] = (cache / DISK_FOLDER).glob("*.sqlite")
            with closing(sqlite3.connect(catalog, isolation_level=None)) as paused:
                paused.execute("BEGIN IMMEDIATE")
                name = "The ordinary key, and the disk cache's lock held elsewhere"
                seconds[name] = asyncio.run(first_tokens(server, ORDINARY, seed))
        return seconds


def table(setup: Setup) -> Iterator[str]:
    runs = [_one_run(setup, seed) for seed, _ in RUNS[: setup.runs]]
    usual = [median(next(iter(run.values()))) for run in runs]
    yield "| Beside | First token | Over the ordinary key's | Slowest |"
    yield "| --- " * 4 + "|"
    for name in runs[0]:
        medians = [median(run[name]) for run in runs]
        ratio = median(own / other for own, other in zip(medians, usual, strict=True))
        slowest = max(max(run[name]) for run in runs)
        yield f"| {name} | {median(medians):.2f} s | {ratio:.1f}x | {slowest:.2f} s |"
