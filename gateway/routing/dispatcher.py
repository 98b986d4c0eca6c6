"""Holds requests in the queue. Only the loop in `Dispatcher.run` lets one go."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import islice

from engine.protocol.errors import RequestError
from gateway.auth.keys import User
from gateway.auth.quotas import Quotas
from gateway.backends.attempt import Attempt, Candidate, Reservation, Ticket
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError, StaleError
from gateway.backends.driver import PlaceAgainError
from gateway.backends.fleet import Fleet
from gateway.backends.registry import Registry
from gateway.request.budget import NoMemoryError, aside
from gateway.request.calls import Call
from gateway.request.form import check_form
from gateway.routing.fair_queue import FairQueue
from gateway.routing.fingerprints import Fingerprints
from gateway.routing.router import Router, speed_of
from gateway.state.ledger import Elsewhere
from gateway.state.opening import State

LOOK_AHEAD = 16  # of a user's requests for a model, past those that wait for a certain backend
RECONSIDER_SECONDS = 0.1
WAIT_FOR_RESTART_SECONDS = 120
WAIT_FOR_UPSTREAM_SECONDS = 3


class Dispatcher:
    def __init__(self, fleet: Fleet, registry: Registry, state: State, max_queue: int) -> None:
        self.queue = FairQueue[Ticket](lambda ticket: ticket.model)
        self.running: set[Attempt] = set()
        self._fleet = fleet
        self._registry = registry
        self._index, self._ledger = state.index, state.ledger
        self._max_queue = max_queue
        self._quotas = Quotas(state.ledger)
        self._fingerprints = Fingerprints()
        self._elsewhere = Elsewhere()
        self._placings: dict[Ticket, asyncio.Future[Attempt]] = {}
        self._contended: set[Attempt] = set()
        """Those that kept others waiting, and so count against their key's share."""
        self._has_waiters = asyncio.Event()
        self._awaiting_model = Counter[str]()

    # One request's way, in order.

    @asynccontextmanager
    async def loaded(self, user: User, call: Call) -> AsyncIterator[None]:
        """Keeps the call's model loaded. Only a call that could then be served may load it."""
        backends = self._registry.of(user)[self._registry.resolve_call(user, call)]
        loaders = filter(None, map(self._fleet.loader_of, backends))
        if all(b.driver.is_loaded for b in backends) and not any(x.needs_swap for x in loaders):
            async with self._registry.loaded(user, call):
                yield
            return
        models = map(self._fleet.local_model, backends)
        await aside(check_form, call, is_for_engine=all(m and m.settings.source for m in models))
        async with AsyncExitStack() as stack:
            async with self._quotas.running(user):
                await self._quotas.check_allowance(user)
                await self._check_room(user)
                self._awaiting_model[user.name] += 1
                try:
                    await stack.enter_async_context(self._registry.loaded(user, call))
                finally:
                    self._awaiting_model[user.name] -= 1
            yield

    @asynccontextmanager
    async def admit(self, ticket: Ticket) -> AsyncIterator[None]:
        """Fingerprint the request, look it up and check the key's limits, in one round trip."""
        user, call = ticket.user, ticket.call
        await self._check_room(user)
        backends = self._registry.eligible(user, ticket.model, call)
        await self._fingerprint(ticket, backends)
        async with AsyncExitStack() as stack:
            questions = self._inquiries(ticket, backends)
            if user.max_concurrent:
                questions.append(stack.enter_async_context(self._quotas.running(user)))
            if user.tokens_per_minute:
                questions.append(self._quotas.check_allowance(user))
            await asyncio.gather(*questions)
            if user.tokens_per_minute and ticket.further_tokens:
                await self._quotas.prepay(user, ticket.further_tokens)
                ticket.prepaid = ticket.further_tokens
                stack.callback(self._return_prepaid, ticket)
            await self._check_room(user)
            yield

    @asynccontextmanager
    async def place(self, ticket: Ticket) -> AsyncIterator[Attempt]:
        """Wait for a backend, and keep the place there for as long as the block runs."""
        self._placings[ticket] = placing = asyncio.get_running_loop().create_future()
        self.queue.add(ticket.user, ticket)
        self._fleet.changed.set()
        error = None
        try:
            yield await placing
        except (RequestError, BackendError, PlaceAgainError) as raised:
            error = type(raised)  # the error itself would keep the request in a cycle
            raise
        finally:
            del self._placings[ticket]
            if placing.cancelled():
                self.queue.remove(ticket.user, ticket)
            elif not placing.exception():
                self._finish(placing.result(), error)

    def note_first_token(self, attempt: Attempt) -> None:
        attempt.backend.load.end_prefill()
        self._fleet.changed.set()

    async def look_again(self, ticket: Ticket) -> None:
        """Other replicas may have been at work since the request was looked up, and servers too."""
        await self._fingerprint(ticket, self._backends(ticket))
        await self._inquire(ticket)

    # Who leaves the queue.

    async def run(self) -> None:
        """After every change, offer each waiting request to the router, in fair order."""
        while True:
            await self._fleet.changed.wait()
            self._fleet.changed.clear()
            self._offer_all()  # a function, whose variables do not keep the last request in memory
            if self.queue:
                self._has_waiters.set()

    def _offer_all(self) -> None:
        if not self.queue:
            return
        router = Router(self._index, self.running, self._elsewhere)
        for ticket in self.queue.in_order(LOOK_AHEAD):
            if self._placings[ticket].cancelled():  # and about to leave the queue
                continue
            try:
                backends = self._reachable(ticket)
                if candidate := router.route(ticket, backends):
                    self._placings[ticket].set_result(self._start(candidate, backends))
                    self._fleet.changed.set()  # a pass sees only the head of each line
            except Exception as error:  # which is that request's, and must not stop the loop
                self.queue.remove(ticket.user, ticket)
                self._placings[ticket].set_exception(error)

    async def keep_looking_up(self) -> None:
        """Backlogs drain and other replicas finish without telling us."""
        while True:
            await self._has_waiters.wait()
            self._has_waiters.clear()
            await asyncio.sleep(RECONSIDER_SECONDS)
            await asyncio.gather(*map(self._inquire, self._next_up()))
            self._fleet.changed.set()

    def _next_up(self) -> list[Ticket]:
        return list(islice(self.queue.in_order(LOOK_AHEAD), LOOK_AHEAD))

    def _reachable(self, ticket: Ticket) -> list[Backend]:
        eligible = self._registry.eligible(ticket.user, ticket.model, ticket.call)
        eligible = [backend for backend in eligible if ticket.only_at in (None, backend)]
        if up := [backend for backend in eligible if backend.is_up]:
            ticket.stranded_since = None
            is_new = any(backend.profile.identity not in ticket.fingerprints for backend in up)
            if is_new or not any(backend.driver.is_loaded for backend in up):
                raise PlaceAgainError
            return [backend for backend in up if backend.name not in ticket.failed_at] or up
        now = time.monotonic()
        ticket.stranded_since = ticket.stranded_since or now
        is_restarting = any(map(self._fleet.is_restarting, eligible))
        patience = WAIT_FOR_RESTART_SECONDS if is_restarting else WAIT_FOR_UPSTREAM_SECONDS
        if now - ticket.stranded_since > patience:
            raise RequestError(f"No backend of {ticket.model} is up.", status=503, retry_after=5)
        return []

    def _start(self, candidate: Candidate, backends: list[Backend]) -> Attempt:
        ticket, backend, tokens = candidate.ticket, candidate.backend, candidate.to_compute
        attempt = Attempt(candidate, Reservation(primed=ticket.primed))
        backend.driver.reserve(attempt, self._elsewhere.leased)
        if self.queue.start(ticket.user, ticket):
            self._contended.add(attempt)
        self._charge(attempt, tokens + ticket.further_tokens)
        self._return_prepaid(ticket)
        backend.load.further_completions += ticket.call.completions - 1
        speed = speed_of(backend, backends)
        backend.load.start(tokens, speed, attempt.started, is_opening=ticket.is_opening)
        self.running.add(attempt)
        self._report()
        return attempt

    def _finish(self, attempt: Attempt, error: type[Exception] | None) -> None:
        ticket, backend, reservation = attempt.ticket, attempt.backend, attempt.reservation
        outcome, usage = attempt.outcome, attempt.outcome.usage
        estimate = attempt.candidate.to_compute + ticket.further_tokens
        is_refused = error is not None and outcome.is_prefilling and error is not NoMemoryError
        if usage.is_reported:
            self._charge(attempt, usage.computed + usage.generated - estimate)
            backend.load.time_prefill(usage.computed - reservation.primed, usage.prompt_seconds)
            backend.load.time_reply(usage.reply_seconds)
        else:  # a client that hangs up early has still had about a token in each chunk
            guessed = ticket.further_tokens if outcome.chunks else 0
            self._charge(attempt, -estimate if is_refused else outcome.chunks - guessed)
        if ticket.outline and not is_refused:
            self._fingerprints.remember(ticket.call, ticket.outline, backend, ticket.user.scope)

        ticket.primed = reservation.primed
        ticket.may_move &= not reservation.has_move_failed
        has_failed = error and issubclass(error, BackendError) and not issubclass(error, StaleError)
        if has_failed or reservation.is_misplaced:
            ticket.failed_at.add(backend.name)

        self._contended.discard(attempt)
        self.running.discard(attempt)
        backend.driver.unreserve(attempt)
        backend.load.further_completions -= ticket.call.completions - 1
        if outcome.is_prefilling:
            backend.load.end_prefill()
        backend.load.end(time.monotonic() - attempt.started)
        self._report()
        self._fleet.changed.set()

    def _charge(self, attempt: Attempt, tokens: int) -> None:
        """An estimate at the start, and the difference at the end."""
        self._quotas.spend(attempt.ticket.user, tokens)
        if attempt in self._contended:
            self.queue.charge(attempt.ticket.user, tokens)

    def _return_prepaid(self, ticket: Ticket) -> None:
        self._quotas.spend(ticket.user, -ticket.prepaid)
        ticket.prepaid = 0

    def _report(self) -> None:
        now = time.monotonic()
        busy = (backend for backend in self._fleet.backends if backend.load.active)
        self._ledger.report({b.owner: (b.load.active, b.load.backlog(now)) for b in busy})

    # What is known of a request before it is placed.

    async def _check_room(self, user: User) -> None:
        # Whoever filled the queue is refused first. The others get as much room again.
        while len(self.queue) + self._awaiting_model.total() >= self._max_queue * (
            1 if self.queue.waiting(user) or self._awaiting_model[user.name] else 2
        ):
            if not self._fleet.changed.is_set():
                raise RequestError("Too many requests are waiting.", status=503, retry_after=1)
            await asyncio.sleep(0)  # the pass that is due may start those ahead

    def _backends(self, ticket: Ticket) -> list[Backend]:
        return self._registry.of(ticket.user).get(ticket.model, [])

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
        self._elsewhere = await self._ledger.elsewhere(leases)
        ticket.leased, ticket.looked_up = self._elsewhere.leased, time.monotonic()
