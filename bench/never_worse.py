"""Tokens that a llama-server computes behind the gateway, over what it computes alone.

    python -m bench.never_worse MODEL.gguf...

Tries every mix of flags on both builds. Tiny models will do, since only tokens are counted.
A cell has the ratio of the totals, and the noise: the most that two direct runs of a seed differed.
"""

import argparse
import asyncio
import itertools
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench import replay, servers, tools

FLAGS = (("-np", "4"), ("-sps", "0"), ("--slot-save-path", "DIR"))


def computed(
    model: Path, program: Path, flags: list[str], scale: float, seed: int, *, is_direct: bool
) -> float:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        flags = [folder if flag == "DIR" else flag for flag in flags]
        upstream = stack.enter_context(
            servers.llama_server(model, "-c", 16384, "-t", 1, *flags, program=program)
        )
        front = (
            upstream
            if is_direct
            else stack.enter_context(servers.warmslot("--upstream", upstream.url))
        )
        asyncio.run(replay.replay(replay.team, [front.url], seed, scale, upstream.url))
        return upstream.metric("llamacpp:prompt_tokens_total")


def cell(model: Path, program: Path, flags: list[str], scale: float, seeds: int) -> str:
    """One seed will not do: a millisecond decides whose prompt the server's RAM cache loses."""
    runs = [
        [computed(model, program, flags, scale, seed, is_direct=way) for way in (True, False, True)]
        for seed in range(1, seeds + 1)
    ]
    alone, behind, again = map(sum, zip(*runs, strict=True))
    noise = max(abs(last / first - 1) for first, _, last in runs)
    return f"{2 * behind / (alone + again):.2f} ±{noise:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--scale", type=float, default=0.1)
    parser.add_argument("--seeds", type=int, default=4)
    arguments = parser.parse_args()
    builds = {"packaged": tools.packaged_llama_server(), "matching": tools.matching_llama_server()}
    columns = list(itertools.product(arguments.models, builds))
    print(f"| Flags | {' | '.join(f'{model.stem}, {build}' for model, build in columns)} |")
    print("| --- " * (len(columns) + 1) + "|")
    for chosen in itertools.product((False, True), repeat=len(FLAGS)):
        flags = [word for flag in itertools.compress(FLAGS, chosen) for word in flag]
        cells = [
            cell(model, builds[build], flags, arguments.scale, arguments.seeds)
            for model, build in columns
        ]
        print(f"| {' '.join(flags) or 'defaults'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
