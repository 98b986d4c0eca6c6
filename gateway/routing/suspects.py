"""Finds the request that kills workers, at the price of one more restart.

When a worker dies, nothing says which of its requests did it. So they are all tried again, but one
at a time, and the one under which a worker dies once more is refused.
"""

from collections.abc import Iterable

import orjson
from cachetools import TTLCache
from xxhash import xxh3_128_digest

from engine.protocol.errors import RequestError
from gateway.backends.attempt import Attempt, Ticket
from gateway.request.budget import aside

REFUSED_SECONDS = 60  # clients send a failed request again by themselves
MOST_REFUSED = 1024


def must_wait(ticket: Ticket, running: Iterable[Attempt]) -> bool:
    """A stream that has begun is never tried again, so it need not be told apart any longer."""
    return ticket.is_suspect and any(
        other.ticket.is_suspect
        and other.ticket.model == ticket.model
        and other.outcome.is_prefilling
        for other in running
    )


class Suspects:
    def __init__(self) -> None:
        self._killers: TTLCache[bytes, None] = TTLCache(MOST_REFUSED, REFUSED_SECONDS)

    async def check(self, ticket: Ticket) -> None:
        if self._killers and await aside(_digest, ticket) in self._killers:
            raise _refusal()

    async def note_death(self, ticket: Ticket) -> None:
        """Raises the client's error the second time."""
        if ticket.is_suspect:
            self._killers[await aside(_digest, ticket)] = None
            raise _refusal()
        ticket.is_suspect = True


def _digest(ticket: Ticket) -> bytes:
    return xxh3_128_digest(orjson.dumps([ticket.user.name, ticket.call.path, ticket.call.body]))


def _refusal() -> RequestError:
    message = "Two workers have died while serving this request, so it is not given another."
    return RequestError(message, status=502, code="killed_worker")
