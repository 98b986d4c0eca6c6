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
from gateway.backends.attempt import Placement, Ticket
from gateway.backends.load import ASSUMED_SPEED
from gateway.observe import misses
from gateway.observe.history import History
from gateway.observe.record import Record

CLIENT_WENT_AWAY = 499
RECENT_RECORDS = 200
WORKER_TIERS = ("pool", "ram", "disk")

log = logging.getLogger("warmslot.requests")


@dataclass
class Entry:
    """A request that is still being served."""

    observe_gap: Callable[[float], None]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    arrived: float = field(default_factory=time.monotonic)
    status: int = 200
    ticket: Ticket | None = None
    placement: Placement | None = None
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
        if placement := entry.placement:
            record.backend, record.slot = placement.backend.name, placement.usage.slot
            record.queue_seconds = placement.started - placement.ticket.arrived
            if entry.first_token:
                record.first_token_seconds = entry.first_token - entry.arrived
            if placement.usage.is_reported and placement.ticket.call.generates:
                self._add_usage(record, placement, entry)
        for listener in self.listeners:
            listener(record)

    def _add_usage(self, record: Record, placement: Placement, entry: Entry) -> None:
        usage = placement.usage
        record.prompt_tokens, record.cached_tokens = usage.prompt, usage.cached
        record.computed_tokens, record.generated_tokens = usage.computed, usage.generated
        record.predicted_tokens = min(placement.predicted, usage.prompt)
        record.reused = _by_tier(placement)
        if record.first_token_seconds is None:
            record.first_token_seconds = placement.started - entry.arrived + usage.prompt_seconds
        miss = misses.explain(placement, self._history)
        speed = placement.backend.load.measured_speed or ASSUMED_SPEED
        record.cause, record.changed, record.reason = miss.cause, miss.changed, miss.reason
        record.lost_tokens, record.lost_seconds = miss.lost_tokens, miss.lost_tokens / speed
        record.saved_seconds = usage.cached / speed


def _by_tier(placement: Placement) -> dict[str, int]:
    """Adds up to the cached tokens that the client was told of."""
    usage, source = placement.usage, placement.source
    if placement.backend.profile.kind != "worker":
        is_file = source is not None and source.place.startswith(("file", "preamble"))
        tier = "file" if is_file or placement.lender else "upstream"
        return {tier: usage.cached} if usage.cached else {}
    tiers, left = {}, usage.cached
    for tier in WORKER_TIERS:
        if tokens := min(left, usage.tiers[tier]):
            tiers[tier] = tokens
            left -= tokens
    return tiers | {"pool": tiers.get("pool", 0) + left} if left else tiers


def _log(record: Record) -> None:
    fields = {
        name: round(value, 4) if isinstance(value, float) else value
        for name, value in vars(record).items()
        if value or (name in ("cached_tokens", "slot") and value is not None)
    }
    log.info("%s", orjson.dumps(fields).decode())
