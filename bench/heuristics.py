"""The engine with and without opening drafts, the one scheduling rule that rests on a timing."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from bench import replay, servers
from bench.servers import Server
from bench.workloads import OURS, Contender, Setup, race

WITHOUT = "without"
NO_OPENING_DRAFTS = """
from engine.protocol.tokens import NO_TOKENS
from engine.speculation.proposer import Proposer
assert Proposer.open
Proposer.open = lambda *arguments: NO_TOKENS
"""


@contextmanager
def patched_warmslot(setup: Setup, code: str) -> Iterator[Server]:
    with servers.patched(code), setup.warmslot() as server:
        yield server


def table(setup: Setup) -> Iterator[str]:
    contenders: dict[str, Contender] = {
        OURS: setup.warmslot,
        WITHOUT: partial(patched_warmslot, setup, NO_OPENING_DRAFTS),
    }
    found = race(replay.team, contenders, setup.runs)
    seconds = " | ".join(f"{found.median(name, 'wall'):.1f} s" for name in contenders)
    yield "| Workload | With opening drafts | Without | Gain |"
    yield "| --- " * 4 + "|"
    yield f"| `team` | {seconds} | {found.ratio('wall'):.2f}x |"
