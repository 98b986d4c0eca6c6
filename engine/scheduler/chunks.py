"""Chunked prefill: how many of each prompt's tokens to compute next."""

from collections.abc import Sequence

TILE = 64  # llama.cpp's fast attention path on CPU takes tokens in tiles of this many


class PrefillSpeed:
    """Prompt tokens a second, lately. It falls as a prompt gets deeper."""

    def __init__(self) -> None:
        self._tokens = 0.0
        self._seconds = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0

    def observe(self, tokens: int, seconds: float) -> None:
        self._tokens = self._tokens / 2 + tokens
        self._seconds = self._seconds / 2 + seconds


def budget(tokens_per_second: float, seconds: float, batch: int) -> int:
    """The whole tiles that fit in that time."""
    return min(batch, max(TILE, int(tokens_per_second * seconds) // TILE * TILE))


def share_out(demands: Sequence[int], tokens: int, batch: int) -> list[int]:
    """How many of about `tokens` each demand gets, in turn, and never more than `batch` in all."""
    shares: list[int] = []
    for wanted in demands:
        total = sum(shares)
        is_first_or_fits = not total or wanted <= tokens - total or tokens - total >= 2 * TILE
        shares.append(min(_chunk(wanted, tokens - total), batch - total) if is_first_or_fits else 0)
    return shares


def goes_well_with(position: int, shared: int) -> bool:
    """On a CPU every token of a tile pays for the cells of every sequence in the batch."""
    return position - shared <= max(2 * TILE, shared // 8)


def _chunk(wanted: int, room: int) -> int:
    """Odd tokens go first, where the context is shortest, and leave whole tiles behind."""
    if wanted <= room:
        return wanted
    chunk = room - (room - wanted) % TILE
    return chunk if chunk >= TILE else min(wanted, TILE + wanted % TILE)
