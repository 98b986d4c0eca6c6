"""How busy a backend is, and how fast, as far as this gateway's own requests show."""

from dataclasses import dataclass

ASSUMED_SPEED = 1000.0
CHURN_HALF_LIFE_SECONDS = 300
ENOUGH_TOKENS_TO_TIME = 64


@dataclass
class Load:
    active: int = 0
    prefilling: int = 0
    measured_speed: float | None = None
    request_seconds: float = 1.0
    _prefill_ends: float = 0.0
    _churn: float = 0.0
    _churn_time: float = 0.0

    def backlog(self, now: float) -> float:
        return max(0.0, self._prefill_ends - now)

    def churn(self, now: float) -> float:
        return float(self._churn * 0.5 ** ((now - self._churn_time) / CHURN_HALF_LIFE_SECONDS))

    def start(self, tokens: int, speed: float, now: float) -> None:
        self.active += 1
        self.prefilling += 1
        self._prefill_ends = max(now, self._prefill_ends) + tokens / speed
        self._churn, self._churn_time = self.churn(now) + tokens, now

    def end_prefill(self) -> None:
        self.prefilling -= 1
        if not self.prefilling:
            self._prefill_ends = 0.0

    def end(self, seconds: float) -> None:
        self.active -= 1
        self.request_seconds += (seconds - self.request_seconds) / 8

    def time_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= ENOUGH_TOKENS_TO_TIME and seconds > 0:
            speed = tokens / seconds
            known = self.measured_speed or speed
            # A timing includes waiting for other prompts, so the fast ones are nearer the truth.
            self.measured_speed = known + (speed - known) * (0.5 if speed > known else 0.02)
