"""Chooses a backend. A pure function, so that the simulation in `bench/` can drive it too."""

from collections.abc import Iterable, Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

COMPUTE_WEIGHT = 3  # computing delays everyone else too, and waiting delays one request
RESTORE_SPEEDUP = 50  # over computing the same tokens
LATER_TURNS = 8  # that a new conversation is expected to bring to wherever it starts
TURN_TOKENS = 1024  # the most that each is expected to add
CROWDING_TOKENS = 16  # for each running reply


class Option(NamedTuple):
    cached: int
    """The prompt's tokens that this backend would not have to compute."""
    restored: int
    """Those of them that are not in a slot."""
    wait: float
    speed: float
    """Prompt tokens a second."""
    running: int
    churn: float
    """Tokens computed there lately. The more, the younger what a new one would push out."""
    openings: float = 0.0
    """Conversations begun there lately. Zero unless this request begins one too."""
    moving: float = 0.0
    """The seconds that another server would spend on saving the cached tokens for this one."""


def choose(options: Sequence[Option], tokens: int, shared: Iterable[int]) -> int:
    """The option with the least cost in seconds.

    `shared` has, for each running request, the length of its common prefix with this prompt.
    """
    usual_churn = fmean(option.churn for option in options) or 1.0
    usual_openings = fmean(option.openings for option in options) or 1.0
    turn_tokens = min(TURN_TOKENS, tokens - max(option.cached for option in options))
    longest_first = sorted(shared, reverse=True)
    own_share = cache(lambda cached: _own_share(cached, tokens, longest_first))

    def cost(option: Option) -> float:
        missing = max(0, tokens - option.cached)
        computing = COMPUTE_WEIGHT * own_share(option.cached)
        displacing = missing * option.churn / usual_churn
        other_work = option.restored / RESTORE_SPEEDUP + option.running * CROWDING_TOKENS
        later = LATER_TURNS * turn_tokens * option.openings / usual_openings
        seconds = option.wait + COMPUTE_WEIGHT * option.moving
        return seconds + (computing + displacing + other_work + later) / option.speed

    return min(range(len(options)), key=lambda index: cost(options[index]))


def soonest(options: Sequence[Option], tokens: int, reply_tokens: float) -> int:
    """Among servers with one cache between them, nothing is at stake but time.

    A reply takes a server as long as `reply_tokens` of a prompt. Both delay all who run there.
    """

    def cost(option: Option) -> float:
        own_work = tokens - option.cached + max(reply_tokens, CROWDING_TOKENS)
        work = (option.running + 1) * own_work + option.restored / RESTORE_SPEEDUP
        return option.wait + COMPUTE_WEIGHT * option.moving + work / option.speed

    return min(range(len(options)), key=lambda index: cost(options[index]))


def _own_share(start: int, end: int, shared: Sequence[int]) -> float:
    """A prefix in demand is worth a second copy, so its cost is split among those who use it."""
    total = 0.0
    for users, length in enumerate([*shared, start], 1):
        boundary = max(start, min(length, end))
        total += max(0, end - boundary) / users
        end = boundary
        if end == start:
            break
    return total
