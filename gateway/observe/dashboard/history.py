"""What requests added up to, step by step, in a fixed amount of memory."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from engine.protocol.errors import Json
from gateway.observe.record import Record

SPANS = (300, 3600, 86400)  # seconds
STEPS_PER_SPAN = 60
SUMMED = (
    "prompt_tokens", "cached_tokens", "computed_tokens", "lost_tokens",
    "saved_seconds", "lost_seconds",
)  # fmt: skip

Cause = tuple[str, str | None]
"""A cause, and for a divergence its reason."""


@dataclass
class Tally:
    sums: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("requests", *SUMMED), 0))
    reused: Counter[str] = field(default_factory=Counter)

    def count(self, record: Record) -> None:
        self.sums["requests"] += 1
        for name in SUMMED:
            self.sums[name] += getattr(record, name)
        self.reused.update(record.reused)


class Series:
    """The last `span` seconds."""

    def __init__(self, span: int) -> None:
        self._step_seconds = span // STEPS_PER_SPAN
        self._steps: dict[int, dict[Cause, Tally]] = {}

    def count(self, record: Record) -> None:
        if record.cause is None:  # it failed, or had no prompt to cache
            return
        window = self._window(record.time)
        if window[-1] not in self._steps:
            kept = {number: step for number, step in self._steps.items() if number in window}
            self._steps = kept | {window[-1]: {}}
        self._steps[window[-1]].setdefault((record.cause, record.reason), Tally()).count(record)

    def is_empty(self, now: float) -> bool:
        return self._steps.keys().isdisjoint(self._window(now))

    def describe(self, now: float) -> Json:
        steps = {number: self._steps.get(number, {}) for number in self._window(now)}
        by_cause: dict[Cause, list[Tally]] = {}
        for step in steps.values():
            for cause, tally in step.items():
                by_cause.setdefault(cause, []).append(tally)
        return {
            "totals": _total(tally for tallies in by_cause.values() for tally in tallies),
            "steps": [
                {"time": number * self._step_seconds} | _total(step.values())
                for number, step in steps.items()
            ],
            "causes": [
                {"cause": cause, "reason": reason} | _total(tallies)
                for (cause, reason), tallies in by_cause.items()
            ],
        }

    def _window(self, now: float) -> range:
        last = int(now // self._step_seconds)
        return range(last - STEPS_PER_SPAN + 1, last + 1)


def _total(tallies: Iterable[Tally]) -> Json:
    total = Tally()
    for tally in tallies:
        for name, amount in tally.sums.items():
            total.sums[name] += amount
        total.reused.update(tally.reused)
    return {**total.sums, "reused": total.reused}
