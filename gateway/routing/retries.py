"""Tries a request until a backend has served it, or it is clear that none will."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from itertools import chain, repeat
from typing import TypeVar

from engine.protocol.errors import RequestError
from gateway.auth.keys import User
from gateway.backends.attempt import Attempt, Ticket
from gateway.backends.client import BackendError, LostError, RefusalError, StaleError
from gateway.backends.driver import PlaceAgainError
from gateway.backends.fleet import Fleet
from gateway.backends.registry import Registry
from gateway.request.calls import Call
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.suspects import Suspects

ATTEMPTS = 3
ATTEMPTS_ON_STALE_KNOWLEDGE = 8
QUICK_PLACINGS, PAUSE_SECONDS = 4, 0.05

T = TypeVar("T")


class Retries:
    def __init__(self, dispatcher: Dispatcher, registry: Registry, fleet: Fleet) -> None:
        self._dispatcher = dispatcher
        self._registry = registry
        self._fleet = fleet
        self._suspects = Suspects()

    def loaded(self, user: User, call: Call) -> AbstractAsyncContextManager[None]:
        return self._dispatcher.loaded(user, call)

    async def run(
        self,
        ticket: Ticket,
        serve: Callable[[Attempt], Awaitable[T]],
        has_replied: Callable[[], bool] = lambda: False,
    ) -> T:
        """A failure is the client's problem only once it has been sent a part of the reply."""
        await self._suspects.check(ticket)
        failures = stale = 0
        pauses = chain([0.0] * QUICK_PLACINGS, repeat(PAUSE_SECONDS))
        async with self._dispatcher.admit(ticket):
            while True:
                try:
                    async with (
                        self._dispatcher.place(ticket) as attempt,
                        attempt.backend.driver.hold(attempt),
                    ):
                        return await serve(attempt)
                except PlaceAgainError:
                    await asyncio.sleep(next(pauses))
                except BackendError as error:
                    stale += isinstance(error, StaleError)
                    failures += not isinstance(error, StaleError)
                    is_spent = failures == ATTEMPTS or stale == ATTEMPTS_ON_STALE_KNOWLEDGE
                    await self._learn_from(error, attempt, is_last=is_spent or has_replied())
                await self._registry.reload(ticket.user, ticket.model)
                await self._dispatcher.look_again(ticket)

    async def _learn_from(self, error: BackendError, attempt: Attempt, *, is_last: bool) -> None:
        """Raises the client's error, if there is to be no further attempt."""
        ticket, backend = attempt.ticket, attempt.backend
        if isinstance(error, StaleError | RefusalError):
            await self._fleet.recheck(backend)
        else:
            self._fleet.suspect(backend)
        if isinstance(error, LostError) and backend.is_supervised:
            await self._suspects.note_death(ticket)
        if isinstance(error, RefusalError) and backend.is_up:
            others = self._registry.eligible(ticket.user, ticket.model, ticket.call)
            is_last |= all(one.name in ticket.failed_at or not one.is_up for one in others)
            if is_last and error.status != 401:  # that one is about our key, not the client's
                retry_after = 1 if error.status == 503 else None
                raise RequestError(str(error), status=error.status, retry_after=retry_after)
        if is_last:
            raise RequestError(f"The backend {backend.name} failed: {error}", status=502)
