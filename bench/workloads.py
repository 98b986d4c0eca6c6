"""The engine against llama-server, on replayed traffic. Each run starts a fresh server."""

import asyncio
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

from bench import replay, servers
from bench.servers import Server

# Neither these seeds nor these scales were used for tuning.
RUNS = ((21, 1.0), (22, 0.9), (23, 1.1))
OURS = "Warmslot"
PEER_FLAGS: dict[str, tuple[str, ...]] = {"defaults": (), "-sps 0": ("-sps", "0")}

Result = dict[str, float]
Contender = Callable[[], AbstractContextManager[Server]]


@dataclass(frozen=True)
class Setup:
    model: Path
    peer: Path
    runs: int
    peer_context: int = 32768

    @contextmanager
    def warmslot(self, *flags: object) -> Iterator[Server]:
        with (
            tempfile.TemporaryDirectory() as cache,
            servers.warmslot("--cache-dir", cache, *(flags or ("--model", self.model))) as server,
        ):
            yield server

    def llama_server(self, *flags: object) -> Server:
        return servers.llama_server(self.model, "-c", self.peer_context, *flags, program=self.peer)


@dataclass
class Race:
    """Each contender's result in each run."""

    results: dict[str, list[Result]] = field(default_factory=dict)

    def median(self, contender: str, figure: str) -> float:
        return median(result[figure] for result in self.results[contender])

    def ratio(self, figure: str) -> float:
        """The median of our advantage over whichever other contender did best in that run."""
        others = [results for name, results in self.results.items() if name != OURS]
        ratios: list[float] = []
        for ours, *theirs in zip(self.results[OURS], *others, strict=True):
            if figure == "tokens_per_second":
                ratios.append(ours[figure] / max(one[figure] for one in theirs))
            else:
                ratios.append(min(one[figure] for one in theirs) / ours[figure])
        return median(ratios)


def race(workload: replay.Workload, contenders: dict[str, Contender], runs: int) -> Race:
    found = Race({name: [] for name in contenders})
    names = list(contenders)
    for number, (seed, scale) in enumerate(RUNS[:runs]):
        for name in names[number:] + names[:number]:
            with contenders[name]() as server:
                result = asyncio.run(
                    replay.replay(
                        workload, [server.url], seed, scale, server.tokenizer_url, server.keys
                    )
                )
                if (
                    name == OURS
                    and server.children
                    and (busy := server.metric("warmslot_worker_busy_seconds_total"))
                ):
                    result["in_llama"] = server.metric("warmslot_worker_llama_seconds_total") / busy
            found.results[name].append(result)
            print(workload.__name__, name, seed, json.dumps(result), file=sys.stderr, flush=True)
    return found


def engine_table(setup: Setup, workloads: list[replay.Workload]) -> Iterator[str]:
    contenders: dict[str, Contender] = {OURS: setup.warmslot}
    contenders |= {name: partial(setup.llama_server, *flags) for name, flags in PEER_FLAGS.items()}
    yield (
        "| Workload | Ideal tokens | Warmslot | llama-server | with `-sps 0` | Overall "
        "| First token | Tokens a second | Longest gap | In llama.cpp |"
    )
    yield "| --- " * 10 + "|"
    for workload in workloads:
        found = race(workload, contenders, setup.runs)
        figures = ("wall", "ttft_mean", "tokens_per_second", "gap_max")
        cells = [
            f"`{workload.__name__}`",
            f"{found.median(OURS, 'ideal'):,.0f}",
            *(tokens_and_seconds(found, name) for name in contenders),
            *(f"{found.ratio(figure):.2f}x" for figure in figures),
            f"{found.median(OURS, 'in_llama'):.1%}",
        ]
        yield f"| {' | '.join(cells)} |"


def tokens_and_seconds(found: Race, name: str) -> str:
    return f"{found.median(name, 'computed'):,.0f} / {found.median(name, 'wall'):.1f} s"
