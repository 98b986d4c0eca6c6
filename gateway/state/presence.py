"""Who is in touch with whom, so that a replica that has lost Redis can still work safely.

Each replica announces itself every second. One that cannot is a *stray*: nobody hears what it does.
It waits until the others are sure to have missed it, and stops before they cease to allow for it.
"""

import time

SILENT_SECONDS = 2.5
# The others miss a replica after that long, and may act on news that is that old.
WAIT_TO_STRAY_SECONDS = 2 * SILENT_SECONDS
LAPSE_SECONDS = 10  # a silent replica's leases and loads count for this long
STRAY_SECONDS = 900
CLOCK_SKEW_SECONDS = 60


class Presence:
    """That of a gateway with no Redis, which has nobody to lose."""

    term = 0
    """Goes up with each break in contact."""

    @property
    def is_current(self) -> bool:
        return True

    @property
    def may_stray(self) -> bool:
        return False

    @property
    def has_strayed_too_long(self) -> bool:
        return False

    @property
    def is_alone(self) -> bool:
        """Whether no other replica was there when it last heard, nor can have taken its place."""
        return True

    @property
    def may_be_unknown(self) -> bool:
        """Whether another replica may be going on in the belief that it is alone."""
        return False

    @property
    def strays_until(self) -> float:
        """The time of day until which another replica may be, or may have been, a stray."""
        return 0.0


class Roster(Presence):
    """What Redis last said of the other replicas."""

    def __init__(self) -> None:
        self._silences: dict[str, float] = {}
        self._heard_at = self._term_began = time.monotonic()
        self._lost_at: float | None = None
        self._strays_until = 0.0

    def hear(self, silences: dict[str, float], asked_at: float) -> None:
        """`silences` has the seconds since each of the others announced itself."""
        if not self.is_current:
            self.term += 1
            self._term_began = time.monotonic()
        self._silences, self._heard_at, self._lost_at = silences, asked_at, None
        shortest = min((s for s in silences.values() if s > SILENT_SECONDS), default=None)
        allowed = STRAY_SECONDS + CLOCK_SKEW_SECONDS
        self._strays_until = 0.0 if shortest is None else time.time() - shortest + allowed

    def lose(self) -> None:
        if self._lost_at is None:
            self._lost_at = time.monotonic()

    def lose_anew(self) -> None:
        """We may have announced ourselves meanwhile, so the wait to stray starts again."""
        self._lost_at = time.monotonic()

    def silences(self) -> dict[str, float]:
        since = time.monotonic() - self._heard_at
        return {replica: seconds + since for replica, seconds in self._silences.items()}

    @property
    def is_current(self) -> bool:
        return self._lost_at is None and time.monotonic() - self._heard_at < SILENT_SECONDS

    @property
    def may_stray(self) -> bool:
        if self._lost_at is None or self.has_strayed_too_long:
            return False
        return time.monotonic() - self._lost_at > WAIT_TO_STRAY_SECONDS

    @property
    def has_strayed_too_long(self) -> bool:
        return self._lost_at is not None and time.monotonic() - self._heard_at > STRAY_SECONDS

    @property
    def is_alone(self) -> bool:
        is_gone = (seconds > STRAY_SECONDS for seconds in self._silences.values())
        return all(is_gone) and not self.has_strayed_too_long

    @property
    def may_be_unknown(self) -> bool:
        is_new = time.monotonic() - self._term_began < WAIT_TO_STRAY_SECONDS
        return self.strays_until > time.time() or (is_new and not self.is_alone)

    @property
    def strays_until(self) -> float:
        # A Redis that thaws runs announcements that are long out of date.
        is_just_back = self.term and time.monotonic() - self._term_began < SILENT_SECONDS
        doubt = time.time() + SILENT_SECONDS if is_just_back and self._silences else 0.0
        return max(self._strays_until, doubt)
