"""Replay a team's chat traffic against any OpenAI-compatible URL and print one JSON line.

    python -m bench.replay team http://127.0.0.1:8080 [--seed 1] [--scale 1.0]

Several URLs are used in turn, as a round-robin balancer would. Every reply has a fixed length
(`ignore_eos`), so all servers do the same job. `computed` is the prompt tokens that the server
says it did not take from its cache. `ideal` is what an unbounded, perfect prefix cache computes for
the same prompts; it needs `/apply-template` and `/tokenize` at the first URL or at `--tokenizer`.
"""

import argparse
import asyncio
import importlib
import inspect
import itertools
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import distribution
from pydoc_data.topics import topics
from typing import Any

import aiohttp

from engine.protocol.errors import Json

Messages = list[dict[str, str]]
WORDS_PER_TOKEN = 0.66
SUBJECTS = (
    "tides",
    "bread",
    "bridges",
    "owls",
    "jazz",
    "glaciers",
    "chess",
    "maps",
    "bees",
    "salt",
)
SOURCE_FILES = ("bisect", "colorsys", "fnmatch", "glob", "heapq", "sched", "shlex", "filecmp")


@dataclass
class Exchange:
    messages: Messages
    started: float
    reply: str = ""
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    reply_tokens: int = 0


class Traffic:
    """Makes seeded prose, sends chat turns and records what came back."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        urls: list[str],
        seed: int,
        scale: float,
        keys: Sequence[str] = (),
        model: str = "default",
    ):
        self.http, self.scale, self.model = http, scale, model
        self.urls = itertools.cycle(urls)
        self._keys = itertools.cycle(keys or [""])
        self._key_of: dict[int, str] = {}
        self.random = random.Random(seed)
        self.words = [w for w in " ".join(topics.values()).split() if any(map(str.isalpha, w))]
        self.exchanges: list[Exchange] = []

    def prose(self, tokens: int) -> str:
        count = max(1, int(tokens * self.scale * WORDS_PER_TOKEN))
        start = self.random.randrange(len(self.words) - count)
        return " ".join(self.words[start : start + count])

    async def turn(self, history: Messages, text: str, tokens: int) -> None:
        """Send `text` as the next user turn and append it and the reply to `history`."""
        history.append({"role": "user", "content": text})
        exchange = Exchange(list(history), time.perf_counter())
        self.exchanges.append(exchange)
        body = {
            "model": self.model, "messages": history, "max_tokens": tokens, "temperature": 0,
            "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True},
        }  # fmt: skip
        if id(history) not in self._key_of:
            self._key_of[id(history)] = next(self._keys)
        url, headers = next(self.urls) + "/v1/chat/completions", bearer(self._key_of[id(history)])
        async with self.http.post(url, json=body, headers=headers) as response:
            if response.status != 200:
                raise RuntimeError(f"{response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    record(exchange, json.loads(line[6:]))
        if not exchange.arrivals:
            raise RuntimeError("the stream ended without any text")
        history.append({"role": "assistant", "content": exchange.reply})


def bearer(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def record(exchange: Exchange, chunk: Json) -> None:
    if "error" in chunk:
        raise RuntimeError(chunk["error"])
    for choice in chunk.get("choices") or []:
        if text := choice["delta"].get("content"):
            exchange.reply += text
            exchange.arrivals.append(time.perf_counter())
    if usage := chunk.get("usage"):
        exchange.prompt_tokens = usage["prompt_tokens"]
        exchange.reply_tokens = usage["completion_tokens"]
        exchange.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def system(text: str) -> Messages:
    return [{"role": "system", "content": text}]


async def converse(t: Traffic, chats: list[Messages], turns: int, size: int, at_once: int) -> None:
    """Advance every chat by `turns`, in a shuffled order, `at_once` requests at a time."""
    room = asyncio.Semaphore(at_once)
    locks = [asyncio.Lock() for _ in chats]

    async def take_turn(chat: int, text: str) -> None:
        async with room, locks[chat]:
            await t.turn(chats[chat], text, 24)

    order = [c for _ in range(turns) for c in t.random.sample(range(len(chats)), len(chats))]
    await asyncio.gather(*[take_turn(chat, t.prose(size)) for chat in order])


async def team(t: Traffic) -> None:
    """10 people share one assistant's 1,500-token system prompt; 5 turns each, 4 at a time."""
    prompt = t.prose(1500)
    await converse(t, [system(prompt) for _ in range(10)], turns=5, size=100, at_once=4)


async def agents(t: Traffic) -> None:
    """4 agents start together on one 2,500-token preamble and take 3 steps each."""
    prompt = t.prose(2500)
    await converse(t, [system(prompt) for _ in range(4)], turns=3, size=100, at_once=4)


async def documents(t: Traffic) -> None:
    """24 one-off questions about three 1,500-token documents, 4 at a time."""
    texts = [t.prose(1500) for _ in range(3)]
    chats = [system(t.random.choice(texts)) for _ in range(24)]
    await converse(t, chats, turns=1, size=30, at_once=4)


async def private(t: Traffic) -> None:
    """6 chats with nothing in common: the control, where no cache can beat a slot per chat."""
    await converse(t, [system(t.prose(300)) for _ in range(6)], turns=4, size=80, at_once=4)


async def stall(t: Traffic) -> None:
    """One person reads a streaming reply while another pastes 3,000 tokens. See `gap_max`."""
    reader = asyncio.create_task(t.turn([], t.prose(50), 300))
    while not reader.done() and not (t.exchanges and t.exchanges[0].arrivals):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await asyncio.gather(reader, t.turn([], t.prose(3000), 8))


async def alone(t: Traffic) -> None:
    """One person, with the server to themselves, reads four replies of 200 tokens."""
    history: Messages = []
    for subject in t.random.sample(SUBJECTS, 4):
        await t.turn(history, f"Write a few paragraphs about {subject}.", 200)


async def rewrite(t: Traffic) -> None:
    """One person pastes three source files, and asks for each back with a small change."""
    for module in t.random.sample(SOURCE_FILES, 3):
        lines = inspect.getsource(importlib.import_module(module)).splitlines()
        start = next(n for n, line in enumerate(lines) if line.startswith(("def ", "class ")))
        code = "\n".join(lines[start : start + int(60 * t.scale)])
        request = "Rewrite this code with type hints. Keep everything else exactly as it is."
        await t.turn([], f"```python\n{code}\n```\n\n{request}", int(400 * t.scale))


async def dialogues(t: Traffic) -> None:
    """10 recorded people share a 1,500-token system prompt; 5 turns each, 4 at a time."""
    prompt, room = t.prose(1500), asyncio.Semaphore(4)

    async def talk(lines: list[str]) -> None:
        history = system(prompt)
        for line in lines:
            async with room:
                await t.turn(history, line, 24)

    await asyncio.gather(*map(talk, t.random.sample(recordings(), 10)))


@cache
def recordings() -> list[list[str]]:
    """The first speaker's first five turns in each chat of BYU PCC Lab's Chit-Chat dataset."""
    file = distribution("chitchat-dataset").locate_file("chitchat_dataset/dataset.json")
    chats = (chat["messages"][:10:2] for chat in json.loads(file.read_text()).values())
    return [
        [" ".join(line["text"] for line in turn) for turn in turns]
        for turns in chats
        if len(turns) == 5
    ]


Workload = Callable[[Traffic], Awaitable[None]]
WORKLOADS: dict[str, Workload] = {
    w.__name__: w for w in (team, agents, documents, dialogues, private, alone, stall, rewrite)
}


async def ideal_tokens(http: aiohttp.ClientSession, url: str, exchanges: list[Exchange]) -> int:
    async def post(path: str, **body: object) -> Json:
        async with http.post(url + path, json=body, raise_for_status=True) as response:
            return dict(await response.json())

    trie: dict[int, Any] = {}
    total = 0
    for exchange in exchanges:
        text = (await post("/apply-template", messages=exchange.messages))["prompt"]
        prompt = (await post("/tokenize", content=text, add_special=True))["tokens"]
        reply = (await post("/tokenize", content=exchange.reply))["tokens"]
        node, fresh = trie, 0
        for position, token in enumerate(prompt + reply[:-1]):
            fresh += token not in node and position < len(prompt)
            node = node.setdefault(token, {})
        total += max(fresh, 1)
    return total


async def replay(
    workload: Workload,
    urls: list[str],
    seed: int = 1,
    scale: float = 1.0,
    tokenizer: str = "",
    keys: Sequence[str] = (),
) -> dict[str, float]:
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(),
        connector=connector,
        headers=bearer(keys[0] if keys else ""),
    ) as http:
        traffic = Traffic(http, urls, seed, scale, keys)
        if workload is dialogues:
            recordings()  # read before the clock starts
        started = time.perf_counter()
        await workload(traffic)
        wall = time.perf_counter() - started
        done = traffic.exchanges
        ideal = await ideal_tokens(http, tokenizer or urls[0], done)
    waits = sorted(e.arrivals[0] - e.started for e in done)
    gaps = [b - a for e in done for a, b in itertools.pairwise(e.arrivals)]
    reading = sum(e.arrivals[-1] - e.arrivals[0] for e in done) or wall
    return {
        "requests": len(done),
        "prompt": sum(e.prompt_tokens for e in done),
        "computed": sum(e.prompt_tokens - e.cached_tokens for e in done),
        "ideal": ideal,
        "wall": round(wall, 2),
        "ttft_mean": round(statistics.fmean(waits), 3),
        "ttft_p50": round(statistics.median(waits), 3),
        "ttft_p95": round(waits[int(0.95 * (len(waits) - 1) + 0.5)], 3),
        "tokens_per_second": round(sum(e.reply_tokens for e in done) / reading, 1),
        "gap_max": round(max(gaps, default=0), 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every text's length")
    parser.add_argument("--tokenizer", default="", help="a URL with /apply-template and /tokenize")
    parser.add_argument(
        "--key", action="append", default=[], help="conversations take these in turn"
    )
    args = parser.parse_args()
    run = replay(
        WORKLOADS[args.workload], args.urls, args.seed, args.scale, args.tokenizer, args.key
    )
    print(json.dumps({"workload": args.workload} | asyncio.run(run)))
