"""Stops doing what does not pay."""

import time

GIVE_UP_BELOW = 0.4
RETRY_SECONDS = 3600


class Payoff:
    def __init__(self, trust: float) -> None:
        """`trust`, from 0 to 1, sets how many early misses it takes to give up."""
        self._score = self._trust = trust
        self._last_judged = 0.0

    @property
    def pays(self) -> bool:
        if self._score < GIVE_UP_BELOW and time.monotonic() - self._last_judged > RETRY_SECONDS:
            self._score = self._trust
        return self._score >= GIVE_UP_BELOW

    def give_up(self) -> None:
        self._score, self._last_judged = 0.0, time.monotonic()

    def judge(self, *, has_paid: bool) -> None:
        self._score += (has_paid - self._score) / 4
        self._last_judged = time.monotonic()
