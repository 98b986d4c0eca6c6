"""Learns whether a server's replies go faster in neighbouring slots or apart.

With `-np N`, llama.cpp decodes replies in one batch only if their slots are neighbours. Which is
better depends on the kernels: on a CPU, a batch of two can be much slower than two of one.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gateway.backends.attempt import Placement
from gateway.backends.load import Fading

ENOUGH_TOKENS = 16  # and the count fades, so that a choice is tested again in the end
SHORTEST_STRETCH_TOKENS = 8  # a reply ends in a burst of chunks that took no decoding
UNTRIED_GAIN = 0.5


@dataclass
class Pace:
    seconds: Fading = field(default_factory=Fading)
    tokens: Fading = field(default_factory=Fading)

    def at(self, now: float) -> float | None:
        """The server's seconds for each token."""
        tokens = self.tokens.at(now)
        return self.seconds.at(now) / tokens if tokens >= ENOUGH_TOKENS else None


class Spacing:
    def __init__(self) -> None:
        self._together, self._apart = Pace(), Pace()
        self._running: dict[int, tuple[Placement, int]] = {}
        self._since = 0.0

    def watch(self, busy: Mapping[int, Placement], now: float) -> None:
        """Call at each change. It times the stretches in which a server does nothing but stream."""
        tokens = sum(one.chunks - before for one, before in self._running.values())
        if tokens >= SHORTEST_STRETCH_TOKENS:
            is_batched = any(slot + 1 in self._running for slot in self._running)
            pace = self._together if is_batched else self._apart
            pace.seconds.add(now - self._since, now)
            pace.tokens.add(tokens, now)
        is_steady = not any(one.is_prefilling for one in busy.values())
        self._running = {slot: (one, one.chunks) for slot, one in busy.items() if is_steady}
        self._since = now

    def slowdown(self, slot: int, busy: Collection[int], now: float) -> float:
        """How much longer replies are expected to take with one in this slot, as a fraction."""
        together, apart = self._together.at(now), self._apart.at(now)
        if not together:
            return 0.0
        apart = apart or together / (1 + UNTRIED_GAIN)
        if together > apart:
            # Conversations return to their slots, so only a fixed pattern keeps them apart.
            is_worse = slot % 2 == 1
        else:
            is_worse = bool(busy) and not (slot - 1 in busy or slot + 1 in busy)
        return max(together, apart) / min(together, apart) - 1 if is_worse else 0.0
