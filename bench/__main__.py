"""Prints the tables of docs/benchmarks.md. Run nothing else on the machine meanwhile."""

import argparse
import asyncio
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from bench import (
    heuristics,
    neighbours,
    overhead,
    replay,
    restart,
    scaling,
    tools,
    upstreams,
    workloads,
)
from gateway.backends.local.workers import fetch_model


def main() -> None:
    traffic = replay.WORKLOADS
    others: dict[str, Callable[[workloads.Setup], Iterator[str]]] = {
        "restart": restart.table,
        "swap": restart.swap_table,
        "neighbours": neighbours.table,
        "upstreams": upstreams.table,
        "overhead": overhead.table,
        "scaling": scaling.table,
        "heuristics": heuristics.table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join([*traffic, *others])}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", type=Path, help="a llama-server to use instead of building one")
    parser.add_argument("--runs", type=int, default=3, choices=(1, 2, 3))
    arguments = parser.parse_args()
    parts = arguments.parts or [*traffic, *others]
    if unknown := {*parts} - {*traffic, *others}:
        parser.error(f"there is no part {min(unknown)}")

    model = asyncio.run(fetch_model(arguments.model, platformdirs.user_cache_path("warmslot")))
    setup = workloads.Setup(model, arguments.peer or tools.matching_llama_server(), arguments.runs)
    chosen = [traffic[part] for part in parts if part in traffic]
    tables = [workloads.engine_table(setup, chosen)] if chosen else []
    for table in [*tables, *(others[part](setup) for part in parts if part in others)]:
        for row in table:
            print(row, flush=True)
        print()


main()
