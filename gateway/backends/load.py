"""How busy a backend is, and how fast, as far as this gateway's own requests show."""

from dataclasses import dataclass, field

ASSUMED_SPEED = 1000.0
HALF_LIFE_SECONDS = 300
ENOUGH_TOKENS_TO_TIME = 64


def smoothed(mean: float, sample: float, over: int) -> float:
    """A running mean of about the last `over` samples. Zero stands for none so far."""
    return mean + (sample - mean) / over if mean else sample


@dataclass
class Fading:
    """A total in which the past counts for less and less."""

    _total: float = 0.0
    _time: float = 0.0

    def at(self, now: float) -> float:
        return float(self._total * 0.5 ** ((now - self._time) / HALF_LIFE_SECONDS))

    def add(self, amount: float, now: float) -> None:
        self._total, self._time = self.at(now) + amount, now


@dataclass
class Load:
    active: int = 0
    further_completions: int = 0
    """Those of the active requests, after the first of each."""
    prefilling: int = 0
    measured_speed: float | None = None
    timings: int = 0
    request_seconds: float = 1.0
    reply_seconds: float = 0.0
    """The time that the backend gives to one reply, out of what running replies share."""
    churn: Fading = field(default_factory=Fading)
    openings: Fading = field(default_factory=Fading)
    _prefill_ends: float = 0.0

    def backlog(self, now: float) -> float:
        return max(0.0, self._prefill_ends - now)

    def start(self, tokens: int, speed: float, now: float, *, is_opening: bool) -> None:
        self.active += 1
        self.prefilling += 1
        self._prefill_ends = max(now, self._prefill_ends) + tokens / speed
        self.churn.add(tokens, now)
        self.openings.add(is_opening, now)

    def end_prefill(self) -> None:
        self.prefilling -= 1
        if not self.prefilling:
            self._prefill_ends = 0.0

    def end(self, seconds: float) -> None:
        self.active -= 1
        self.request_seconds = smoothed(self.request_seconds, seconds, over=8)

    def time_reply(self, seconds: float) -> None:
        self.reply_seconds = smoothed(self.reply_seconds, seconds / self.active, over=8)

    def time_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= ENOUGH_TOKENS_TO_TIME and seconds > 0:
            self.timings += 1
            speed = tokens / seconds
            known = self.measured_speed or speed
            # A timing includes waiting for other prompts, so the fast ones are nearer the truth.
            self.measured_speed = known + (speed - known) * (0.5 if speed > known else 0.02)
