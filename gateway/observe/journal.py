"""Turns each request into one record, for the log, the metrics and the dashboard."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import orjson

from engine.protocol.errors import RequestError
from gateway.auth.keys import User
from gateway.backends.attempt import Attempt, Ticket
from gateway.backends.load import ASSUMED_SPEED
from gateway.observe import misses
from gateway.observe.history import History
from gateway.observe.record import Record

CLIENT_WENT_AWAY = 499
RECENT_RECORDS = 200

log = logging.getLogger("warmslot.requests")


@dataclass
class Entry:
    """A request that is still being served."""

    observe_gap: Callable[[float], None]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    arrived: float = field(default_factory=time.monotonic)
    status: int = 200
    ticket: Ticket | None = None
    attempt: Attempt | None = None
    first_token: float | None = None
    last_token: float = 0.0

    def tokens_arrived(self, now: float) -> None:
        if self.first_token is None:
            self.first_token = now
        else:
            self.observe_gap(now - self.last_token)
        self.last_token = now


class Journal:
    def __init__(self, observe_gap: Callable[[float], None]) -> None:
        self.recent: deque[Record] = deque(maxlen=RECENT_RECORDS)
        self.listeners: list[Callable[[Record], None]] = [self.recent.append, _log]
        self._observe_gap = observe_gap
        self._history = History()

    @contextmanager
    def entry(self, user: User, route: str) -> Iterator[Entry]:
        entry = Entry(self._observe_gap)
        try:
            yield entry
        except RequestError as error:
            entry.status = error.status
            raise
        except asyncio.CancelledError:
            entry.status = CLIENT_WENT_AWAY
            raise
        except Exception:
            entry.status = 500
            raise
        finally:
            seconds = time.monotonic() - entry.arrived
            record = Record(entry.id, time.time(), user.name, route, entry.status, seconds)
            # The reply goes out first.
            asyncio.get_running_loop().call_soon(self._file, record, entry)

    def _file(self, record: Record, entry: Entry) -> None:
        if ticket := entry.ticket:
            record.model, record.rewrites = ticket.model, ticket.call.rewrites
            record.dropped_messages = ticket.call.dropped_messages
        if attempt := entry.attempt:
            named = attempt.reservation.slot
            record.backend = attempt.backend.name
            record.slot = attempt.outcome.usage.slot if named is None else named
            record.queue_seconds = attempt.started - attempt.ticket.arrived
            if entry.first_token:
                record.first_token_seconds = entry.first_token - entry.arrived
            if attempt.outcome.usage.is_reported and attempt.ticket.call.generates:
                self._add_usage(record, attempt, entry)
            else:  # with no cause, so the cache's own figures leave it out
                record.prompt_tokens = record.computed_tokens = attempt.outcome.usage.prompt
        for listener in self.listeners:
            listener(record)

    def _add_usage(self, record: Record, attempt: Attempt, entry: Entry) -> None:
        usage = attempt.outcome.usage
        record.prompt_tokens, record.cached_tokens = usage.prompt, usage.cached
        record.computed_tokens, record.generated_tokens = usage.computed, usage.generated
        record.predicted_tokens = min(attempt.candidate.predicted, usage.prompt)
        record.reused = attempt.backend.driver.reused_by_tier(attempt)
        if record.first_token_seconds is None:
            record.first_token_seconds = attempt.started - entry.arrived + usage.prompt_seconds
        miss = misses.explain(attempt, self._history)
        speed = attempt.backend.load.measured_speed or ASSUMED_SPEED
        record.cause, record.changed, record.reason = miss.cause, miss.changed, miss.reason
        record.lost_tokens, record.lost_seconds = miss.lost_tokens, miss.lost_tokens / speed
        record.saved_seconds = usage.cached / speed


def _log(record: Record) -> None:
    fields = {
        name: round(value, 4) if isinstance(value, float) else value
        for name, value in vars(record).items()
        if value or (name in ("cached_tokens", "slot") and value is not None)
    }
    log.info("%s", orjson.dumps(fields).decode())
