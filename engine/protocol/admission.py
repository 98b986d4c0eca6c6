"""When a KV pool can take one more request. The gateway holds back what a worker would."""

from collections.abc import Collection
from typing import NamedTuple

REPLY_HEADROOM = 64  # cells kept free for each reply, so that a new one is not preempted at once


class Demand(NamedTuple):
    cells: int
    """For its tokens so far, without those that it shares with another of the requests."""
    reply_tokens: int


def fit_together(demands: Collection[Demand], pool_cells: int) -> bool:
    needed = sum(cells + min(reply_tokens, REPLY_HEADROOM) for cells, reply_tokens in demands)
    return len(demands) == 1 or needed <= pool_cells
