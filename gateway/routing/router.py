"""Gathers what is known of each backend, and asks the planner where a request should go."""

import time
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean

from engine.protocol.blocks import Chain
from gateway.backends.attempt import Placement, Ticket
from gateway.backends.backend import Backend
from gateway.backends.load import ASSUMED_SPEED
from gateway.routing import planner
from gateway.routing.shared_caches import Pools
from gateway.state.fingerprint import NO_FINGERPRINT
from gateway.state.index import Holder, Index, RemoteMatches, common_blocks
from gateway.state.ledger import Elsewhere

# Once a worker has this much prefill ahead, long prompts stay in the queue, where order is fair.
FULL_BACKLOG_SECONDS = 1.0
SHORT_PROMPT_SECONDS = 0.25
TIMINGS_TO_TELL_APART = 8  # prompts that share a batch each seem slow
IN_A_SLOT = ("slot", "flight", "server")
NEAREST_FIRST = ("slot", "flight", "preamble", "ram")


@dataclass
class Waiters:
    """The requests that chose to wait, in one pass over the queue."""

    counts: Counter[Backend] = field(default_factory=Counter)
    for_space: set[Backend] = field(default_factory=set)
    """Smaller requests may not slip into these pools, or a large one would never start."""


class Router:
    def __init__(self, index: Index) -> None:
        self.flights: set[Placement] = set()
        self.elsewhere = Elsewhere()
        self._index = index

    def choose(self, ticket: Ticket, backends: list[Backend], ahead: Waiters) -> Placement | None:
        """None if the best thing is to wait. `ahead` has those who chose that before it."""
        shared = self._shared_blocks(ticket)
        offers = [self._offer(ticket, backend, shared) for backend in backends]
        offers = [o for o in offers if o.fingerprint.tokens < o.backend.profile.context] or offers
        most = max(offer.matched for offer in offers)
        if ticket.may_reuse and any(
            o.backend.driver.is_about_to_offer(o, shared, self.elsewhere.leased, most)
            for o in offers
        ):
            return None

        best = self._best(offers, shared, ahead) if len(offers) > 1 else offers[0]
        if not self._fits_pool(best):
            ahead.for_space.add(best.backend)
        if best.backend in ahead.for_space or not self._can_start(best):
            ahead.counts[best.backend] += 1
            return None
        best.best_anywhere = max(
            o.fingerprint.tokens_in(max(o.matches.values(), default=0)) for o in offers
        )
        return best

    def _best(
        self, offers: list[Placement], shared: dict[Placement, int], ahead: Waiters
    ) -> Placement:
        """The cache is chosen first, and then the server, if several share that cache."""
        backends, tokens = [offer.backend for offer in offers], offers[0].fingerprint.tokens
        pools = Pools(offers)
        pools.lend_idle_slots()
        options = {o: self._option(o, ahead.counts[o.backend], backends) for o in offers}
        lengths = [flight.fingerprint.tokens_in(blocks) for flight, blocks in shared.items()]
        best = offers[planner.choose([*options.values()], tokens, lengths)]
        alike = [offer for offer in pools.around(best) if offer.predicted >= best.predicted]
        reply_tokens = fmean(o.backend.load.reply_seconds * options[o].speed for o in alike)
        return alike[planner.soonest([options[o] for o in alike], tokens, reply_tokens)]

    def _shared_blocks(self, ticket: Ticket) -> dict[Placement, int]:
        """How many blocks the prompt has in common with each request in flight."""
        chains: list[Chain] = [fingerprint.blocks for fingerprint in ticket.fingerprints.values()]
        return {
            flight: common_blocks(blocks, theirs)
            for blocks in chains
            if blocks
            for flight in self.flights
            if (theirs := flight.fingerprint.blocks) and theirs[0] == blocks[0]
        }

    def _offer(self, ticket: Ticket, backend: Backend, shared: dict[Placement, int]) -> Placement:
        driver, identity = backend.driver, backend.profile.identity
        fingerprint = ticket.fingerprints.get(identity, NO_FINGERPRINT)
        remote = ticket.remote_matches.get(identity) or RemoteMatches()
        matches = self._index.match(fingerprint.blocks, driver.owners(), remote)
        if backend.profile.kind == "worker":  # which lets a request join one that is prefilling
            joined = (blocks for flight, blocks in shared.items() if flight.backend is backend)
            if blocks := max(joined, default=0):
                matches[Holder(backend.owner, "flight")] = blocks
        usable = driver.usable(matches, fingerprint, self.elsewhere.leased)
        if not ticket.may_reuse:
            usable = {}
        source = max(usable, key=lambda holder: (usable[holder], _nearness(holder)), default=None)
        predicted = fingerprint.tokens_in(usable[source]) if source else 0
        home, replied = fingerprint.home
        has_blocks = max(usable.values(), default=0) == len(fingerprint.blocks)
        if home == backend.owner and has_blocks and ticket.may_reuse:
            predicted = replied  # the last partial block and the reply are only there
        in_flight = fingerprint.tokens_in(usable.get(Holder(backend.owner, "flight"), 0))
        cells = fingerprint.tokens - in_flight
        return Placement(ticket, backend, fingerprint, matches, source, predicted, cells=cells)

    def _option(self, offer: Placement, ahead: int, peers: list[Backend]) -> planner.Option:
        backend, load, now = offer.backend, offer.backend.load, time.monotonic()
        active, backlog = self.elsewhere.loads.get(backend.owner, (0, 0.0))
        wait = load.backlog(now) + backlog
        if not (backend.driver.has_room(self.elsewhere.leased) and self._fits_pool(offer)):
            turn = (ahead + 1) * load.request_seconds / max(1, load.active)
            wait += max(turn, now - offer.ticket.arrived)  # a wait that has dragged on may go on
        moving = 0.0
        if lender := offer.lender:
            moving = lender.driver.hand_over_seconds(offer.predicted) or 0.0
            wait = max(wait, lender.load.backlog(now))
        is_stored = offer.source is not None and not offer.source.place.startswith(IN_A_SLOT)
        return planner.Option(
            cached=offer.predicted,
            restored=offer.predicted if is_stored or lender else 0,
            wait=wait,
            speed=speed_of(backend, peers),
            running=load.active + active,
            moving=moving,
            churn=load.churn.at(now),
            openings=load.openings.at(now) if offer.ticket.is_opening else 0,
        )

    def _fits_pool(self, offer: Placement) -> bool:
        """What does not fit would wait inside the worker, which knows nothing of fair shares."""
        pool = offer.backend.profile.engine.get("kv_tokens")
        if not (pool and offer.backend.load.active):
            return True
        return bool(
            offer.cells + sum(f.cells for f in self.flights if f.backend is offer.backend) <= pool
        )

    def _can_start(self, offer: Placement) -> bool:
        backend, load = offer.backend, offer.backend.load
        if not backend.driver.has_room(self.elsewhere.leased):
            return False
        if backend.profile.kind != "worker" or load.prefilling < 2:
            return True
        is_short = offer.to_compute <= SHORT_PROMPT_SECONDS * (load.measured_speed or ASSUMED_SPEED)
        return is_short or load.backlog(time.monotonic()) < FULL_BACKLOG_SECONDS


def speed_of(backend: Backend, peers: list[Backend]) -> float:
    """Timings are noisy, and a backend that seemed slow once would get no work to prove itself on.

    So our own workers all count as alike, and other servers unless they clearly differ.
    """
    own = backend.load.measured_speed if backend.load.timings >= TIMINGS_TO_TELL_APART else None
    timed = {peer: speed for peer in peers if (speed := peer.load.measured_speed)}
    siblings = [speed for peer, speed in timed.items() if peer.is_supervised]
    measured = siblings if backend.is_supervised and siblings else list(timed.values())
    usual = fmean(measured) if measured else ASSUMED_SPEED
    is_apart = own and not backend.is_supervised and abs(own - usual) > usual / 3
    return own if own and is_apart else usual


def _nearness(holder: Holder) -> int:
    kind = holder.place.partition(":")[0]
    return -NEAREST_FIRST.index(kind) if kind in NEAREST_FIRST else -len(NEAREST_FIRST)
