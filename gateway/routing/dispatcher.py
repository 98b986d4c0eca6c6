"""Holds requests in the queue, and lets each go when there is a good place for it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import islice

from engine.protocol.errors import RequestError
from gateway.auth.quotas import Quotas
from gateway.backends.attempt import Placement, Ticket
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.backends.driver import PlaceAgainError
from gateway.backends.fleet import Fleet
from gateway.backends.registry import Registry
from gateway.routing.fair_queue import FairQueue
from gateway.routing.fingerprints import Fingerprints
from gateway.routing.router import Router, Waiters, speed_of
from gateway.state.index import Index
from gateway.state.ledger import Ledger

LOOK_AHEAD = 16  # of a user's requests for a model, past those that wait for a certain backend
RECONSIDER_SECONDS = 0.1
WAIT_FOR_RESTART_SECONDS = 120
WAIT_FOR_UPSTREAM_SECONDS = 3


class Dispatcher:
    def __init__(
        self, fleet: Fleet, models: Registry, index: Index, ledger: Ledger, max_queue: int
    ) -> None:
        self.queue = FairQueue[Ticket](lambda ticket: ticket.model)
        self.siting = Router(index)
        self._fleet = fleet
        self._models = models
        self._index = index
        self._ledger = ledger
        self._max_queue = max_queue
        self._quotas = Quotas(ledger)
        self._fingerprints = Fingerprints()
        self._contended: set[Placement] = set()
        """Those that kept others waiting, and so count against their key's share."""
        self._has_waiters = asyncio.Event()
        fleet.on_change = self._dispatch

    @asynccontextmanager
    async def admit(self, ticket: Ticket) -> AsyncIterator[None]:
        """Fingerprint the request, look it up and check the key's limits, in one round trip."""
        user, call = ticket.user, ticket.call
        self._check_room(ticket)
        backends = self._models.candidates(user, ticket.model, call)
        await self._fingerprint(ticket, backends)
        async with AsyncExitStack() as stack:
            await asyncio.gather(
                stack.enter_async_context(self._quotas.running(user)),
                self._quotas.check_allowance(user),
                *self._inquiries(ticket, backends),
            )
            self._check_room(ticket)
            yield

    @asynccontextmanager
    async def place(self, ticket: Ticket) -> AsyncIterator[Placement]:
        """Wait for a backend, and hold the place there for as long as the block runs."""
        ticket.placed = placed = asyncio.get_running_loop().create_future()
        self.queue.add(ticket.user, ticket)
        try:
            self._dispatch()
            placement = await asyncio.shield(placed)
            async with placement.backend.driver.hold(placement):
                yield placement
        except (RequestError, BackendError, PlaceAgainError):
            if placed.done() and not placed.exception():
                placed.result().is_refused = placed.result().is_prefilling
            raise
        finally:
            if not placed.done():
                self.queue.remove(ticket.user, ticket)
            elif not placed.exception():
                self._close(placed.result())

    async def look_again(self, ticket: Ticket) -> None:
        """Other replicas may have been at work since the request was looked up, and servers too."""
        await self._fingerprint(ticket, self._backends(ticket))
        await self._inquire(ticket)

    async def run(self) -> None:
        """Backlogs drain and other replicas finish without telling us, so keep looking."""
        while True:
            await self._has_waiters.wait()
            await asyncio.sleep(RECONSIDER_SECONDS)
            if self.queue:
                next_up = islice(self.queue.in_order(LOOK_AHEAD), LOOK_AHEAD)
                await asyncio.gather(*map(self._inquire, list(next_up)))
                self._dispatch()
            else:
                self._has_waiters.clear()

    def _check_room(self, ticket: Ticket) -> None:
        # Whoever filled the queue is refused first. The others get as much room again.
        waiting = len(self.queue)
        if waiting >= self._max_queue * (1 if self.queue.waiting(ticket.user) else 2):
            raise RequestError("Too many requests are waiting.", status=503, retry_after=1)

    def _backends(self, ticket: Ticket) -> list[Backend]:
        return self._models.of(ticket.user).get(ticket.model, [])

    async def _fingerprint(self, ticket: Ticket, backends: list[Backend]) -> None:
        for backend in sorted(backends, key=lambda backend: not backend.is_up):
            if backend.profile.identity not in ticket.fingerprints:
                ticket.fingerprints[backend.profile.identity] = await self._fingerprints.of(
                    ticket.call, ticket.outline, backend, ticket.user.scope
                )

    async def _inquire(self, ticket: Ticket) -> None:
        await asyncio.gather(*self._inquiries(ticket, self._backends(ticket)))

    def _inquiries(self, ticket: Ticket, backends: list[Backend]) -> list[Awaitable[None]]:
        look_ups = [self._look_up(ticket, identity, backends) for identity in ticket.fingerprints]
        return [*look_ups, self._ask_other_replicas(ticket)]

    async def _look_up(self, ticket: Ticket, identity: str, backends: list[Backend]) -> None:
        alike = (backend for backend in backends if backend.profile.identity == identity)
        owners = {owner for backend in alike for owner in backend.driver.owners()}
        blocks = ticket.fingerprints[identity].blocks
        ticket.remote_matches[identity] = await self._index.look_up(blocks, owners)

    async def _ask_other_replicas(self, ticket: Ticket) -> None:
        leases = [name for backend in self._fleet.backends for name in backend.driver.leases()]
        self.siting.elsewhere = await self._ledger.elsewhere(leases)
        ticket.leased, ticket.looked_up = self.siting.elsewhere.leased, time.monotonic()

    def _dispatch(self) -> None:
        ahead = Waiters()
        for ticket in self.queue.in_order(LOOK_AHEAD):
            try:
                backends = self._reachable(ticket)
            except (RequestError, PlaceAgainError) as error:
                self.queue.remove(ticket.user, ticket)
                ticket.placed.set_exception(error)
                continue
            leased = self.siting.elsewhere.leased
            has_room = any(backend.driver.has_room(leased) for backend in backends)
            if has_room and (placement := self.siting.choose(ticket, backends, ahead)):
                self._start(placement, backends)
        if self.queue:
            self._has_waiters.set()

    def _reachable(self, ticket: Ticket) -> list[Backend]:
        candidates = self._models.candidates(ticket.user, ticket.model, ticket.call)
        candidates = [backend for backend in candidates if ticket.only_at in (None, backend)]
        if up := [backend for backend in candidates if backend.is_up]:
            ticket.stranded_since = None
            is_new = any(backend.profile.identity not in ticket.fingerprints for backend in up)
            if is_new or not any(backend.driver.is_loaded for backend in up):
                raise PlaceAgainError
            return [backend for backend in up if backend.name not in ticket.failed_at] or up
        now = time.monotonic()
        ticket.stranded_since = ticket.stranded_since or now
        is_restarting = any(map(self._fleet.is_restarting, candidates))
        patience = WAIT_FOR_RESTART_SECONDS if is_restarting else WAIT_FOR_UPSTREAM_SECONDS
        if now - ticket.stranded_since > patience:
            raise RequestError(f"No backend of {ticket.model} is up.", status=503, retry_after=5)
        return []

    def _start(self, placement: Placement, backends: list[Backend]) -> None:
        ticket, load = placement.ticket, placement.backend.load
        placement.usage.primed = ticket.primed
        placement.backend.driver.reserve(placement, self.siting.elsewhere.leased)
        if self.queue.start(ticket.user, ticket):
            self._contended.add(placement)
        self._charge(placement, placement.to_compute)
        speed = speed_of(placement.backend, backends)
        load.start(placement.to_compute, speed, placement.started, is_opening=ticket.is_opening)
        self.siting.flights.add(placement)
        placement.on_progress = partial(self._on_progress, placement.backend)
        self._report()
        ticket.placed.set_result(placement)

    def _on_progress(self, backend: Backend) -> None:
        backend.driver.on_progress()
        self._dispatch()

    def _close(self, placement: Placement) -> None:
        ticket, backend, usage = placement.ticket, placement.backend, placement.usage
        if usage.is_reported:
            self._charge(placement, usage.computed + usage.generated - placement.to_compute)
            backend.load.time_prefill(usage.computed - usage.primed, usage.prompt_seconds)
            backend.load.time_reply(usage.reply_seconds)
        else:  # a client that hangs up early has still had about a token in each chunk
            self._charge(
                placement, -placement.to_compute if placement.is_refused else placement.chunks
            )
        if ticket.outline and not placement.is_refused:
            self._fingerprints.remember(ticket.call, ticket.outline, backend, ticket.user.scope)
        ticket.primed = usage.primed
        self._contended.discard(placement)
        backend.driver.unreserve(placement)
        self.siting.flights.discard(placement)
        placement.on_progress = lambda: None
        placement.prefilled()
        backend.load.end(time.monotonic() - placement.started)
        self._report()
        self._dispatch()

    def _charge(self, placement: Placement, tokens: int) -> None:
        """An estimate at the start, and the difference at the end."""
        self._quotas.spend(placement.ticket.user, tokens)
        if placement in self._contended:
            self.queue.charge(placement.ticket.user, tokens)

    def _report(self) -> None:
        now = time.monotonic()
        busy = (backend for backend in self._fleet.backends if backend.load.active)
        self._ledger.report({b.owner: (b.load.active, b.load.backlog(now)) for b in busy})
