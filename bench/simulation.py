"""Drives the real planner and index with a production trace, on many simulated backends.

    python -m bench.simulation TRACE.jsonl.gz

A trace line has `timestamp` in ms, `input_length`, `output_length`, and `hash_ids`, the ids of
512-token prefix blocks, as in Mooncake's traces.
"""

import argparse
import gzip
import heapq
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from engine.protocol.blocks import BlockHash, Chain
from engine.protocol.events import CacheEvent
from gateway.backends.load import Load
from gateway.routing import planner
from gateway.state.index import Holder, Index, RemoteMatches, common_blocks

BLOCK_TOKENS = 512
TOTAL_TOKENS = 32_000_000
BUSY = 0.6
REPLY_TOKENS_PER_SECOND = 50


@dataclass(frozen=True)
class Request:
    time: float
    tokens: int
    reply_tokens: int
    blocks: Chain


@dataclass
class Backend:
    """Prefills one prompt at a time, and keeps an LRU cache that it reports to the index."""

    name: str
    capacity: int
    index: Index
    cache: OrderedDict[BlockHash, None] = field(default_factory=OrderedDict)
    load: Load = field(default_factory=Load)
    computed: int = 0

    def serve(self, request: Request) -> int:
        """Returns the tokens that it had to compute."""
        hits = next(
            (n for n, b in enumerate(request.blocks) if b not in self.cache), len(request.blocks)
        )
        for block in reversed(request.blocks):  # tails leave before heads
            self.cache[block] = None
            self.cache.move_to_end(block)
        evicted = [
            self.cache.popitem(last=False)[0] for _ in range(len(self.cache) - self.capacity)
        ]
        self.index.change(self.name, CacheEvent("ram", "add", request.blocks[hits:]))
        self.index.change(self.name, CacheEvent("ram", "drop", evicted))
        computed = max(0, request.tokens - hits * BLOCK_TOKENS)
        self.computed += computed
        return computed


Policy = Callable[[int, list[planner.Option], int, Iterable[int]], int]
POLICIES: dict[str, Policy] = {
    "Warmslot": lambda _, options, tokens, shared: planner.choose(options, tokens, shared),
    "round-robin": lambda number, options, *_: number % len(options),
    "longest match only": lambda _, options, *__: max(
        range(len(options)), key=lambda n: (options[n].cached, -options[n].wait)
    ),
}


@dataclass(frozen=True)
class Outcome:
    hit_rate: float
    peak_load: float
    """The busiest backend's computed tokens over the mean."""
    busy: float
    first_token_seconds: float


def simulate(
    trace: list[Request], count: int, speed: float, policy: Policy, total: int = TOTAL_TOKENS
) -> Outcome:
    index = Index()
    backends = [Backend(str(n), total // count // BLOCK_TOKENS, index) for n in range(count)]
    names = [backend.name for backend in backends]
    running: list[tuple[float, int, int]] = []
    waits = []
    for number, request in enumerate(trace):
        now = request.time
        while running and running[0][0] <= now:
            backends[heapq.heappop(running)[2]].load.end(0)
        matches = index.match(request.blocks, names, RemoteMatches())
        # A trace has no roles. At most its first block, the system prompt, is seen before a turn.
        is_opening = max(matches.values(), default=0) <= 1
        options = [
            planner.Option(
                cached=min(request.tokens, matches.get(Holder(b.name, "ram"), 0) * BLOCK_TOKENS),
                restored=0,
                wait=b.load.backlog(now),
                speed=speed,
                running=b.load.active,
                churn=b.load.churn.at(now),
                openings=b.load.openings.at(now) if is_opening else 0,
            )
            for b in backends
        ]
        others = (trace[other].blocks for _, other, _ in running)
        shared = (common_blocks(request.blocks, blocks) * BLOCK_TOKENS for blocks in others)
        chosen = policy(number, options, request.tokens, shared)
        load = backends[chosen].load
        load.start(backends[chosen].serve(request), speed, now, is_opening=is_opening)
        waits.append(load.backlog(now))
        ends = now + waits[-1] + request.reply_tokens / REPLY_TOKENS_PER_SECOND
        heapq.heappush(running, (ends, number, chosen))
    computed = [backend.computed for backend in backends]
    return Outcome(
        1 - sum(computed) / sum(request.tokens for request in trace),
        max(computed) / fmean(computed),
        fmean(computed) / speed / trace[-1].time,
        fmean(waits),
    )


def compare(trace: list[Request], count: int, total: int = TOTAL_TOKENS) -> dict[str, Outcome]:
    """Each policy, and one pooled cache. Backends are as fast as makes that pool 60% busy."""
    pooled = simulate(trace, 1, 1.0, POLICIES["round-robin"], total)
    speed = pooled.busy / BUSY / count
    outcomes = {
        name: simulate(trace, count, speed, policy, total) for name, policy in POLICIES.items()
    }
    return {
        "one pooled cache": simulate(trace, 1, speed * count, POLICIES["round-robin"], total)
    } | outcomes


def read(path: Path) -> list[Request]:
    with gzip.open(path) as lines:
        return [
            Request(
                row["timestamp"] / 1000,
                row["input_length"],
                row["output_length"],
                [BlockHash(number.to_bytes(16)) for number in row["hash_ids"]],
            )
            for row in map(json.loads, lines)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    trace = read(parser.parse_args().trace)
    print("| Backends | Policy | Hit rate | Of pooled | Peak load | Busy | First token |")
    print("| --- " * 7 + "|")
    for count in (8, 64):
        outcomes = compare(trace, count)
        for name, one in outcomes.items():
            share = one.hit_rate / outcomes["one pooled cache"].hit_rate
            print(
                f"| {count} | {name} | {one.hit_rate:.1%} | {share:.1%} | {one.peak_load:.2f} "
                f"| {one.busy:.0%} | {one.first_token_seconds:.1f} s |"
            )


if __name__ == "__main__":
    main()
