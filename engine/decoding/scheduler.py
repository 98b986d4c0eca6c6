"""Which prompt tokens to compute next. Pure decisions over plain numbers."""

from collections.abc import Sequence
from typing import NamedTuple

TILE = 64  # llama.cpp's fast attention path on CPU takes tokens in tiles of this many
WORTH_PADDING = 46  # from here on, a whole tile is quicker than the tokens alone
PATIENCE = 4


class Demand(NamedTuple):
    due: int
    tokens: int


def due(prefilled_so_far: int, tokens: int) -> int:
    """A place in line. A short prompt passes a long one, but only for so long."""
    return prefilled_so_far + PATIENCE * tokens


def budget(tokens_per_second: float, seconds: float, batch: int) -> int:
    """The whole tiles that fit in that time."""
    return min(batch, max(TILE, int(tokens_per_second * seconds) // TILE * TILE))


def share_out(demands: Sequence[Demand], tokens: int, batch: int, *, mixes: bool) -> list[int]:
    """How many tokens each demand gets of about `tokens`, and never more than `batch` in all.

    Unless it `mixes`, a batch takes a second prompt only to fill its first tile: on a CPU, every
    token of a tile pays for the cells of every sequence in the batch.
    """
    shares = [0] * len(demands)
    total = 0
    for index in sorted(range(len(demands)), key=lambda i: demands[i].due):
        wanted, room = demands[index].tokens, tokens - total
        if total and not mixes and (total >= TILE or wanted >= TILE):
            break
        if room <= 0:
            break
        shares[index] = min(_chunk(wanted, room), batch - total)
        total += shares[index]
    return shares


def padding(tokens: int) -> int:
    return TILE - tokens if WORTH_PADDING <= tokens < TILE else 0


def _chunk(wanted: int, room: int) -> int:
    """Odd tokens go first, where the context is shortest, and leave whole tiles behind."""
    if wanted <= room:
        return wanted
    chunk = room - (room - wanted) % TILE
    return chunk if chunk >= TILE else min(wanted, TILE + wanted % TILE)
