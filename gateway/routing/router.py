"""Gathers what is known of each backend, and asks the planner where a request should go."""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from statistics import fmean
from typing import get_args

from gateway.backends.attempt import Attempt, Candidate, Ticket
from gateway.backends.backend import Backend
from gateway.backends.load import ASSUMED_SPEED
from gateway.routing import planner, suspects
from gateway.routing.shared_caches import SharedCaches
from gateway.state.fingerprint import NO_FINGERPRINT
from gateway.state.index import Holder, Index, Kind, RemoteMatches, common_blocks
from gateway.state.ledger import Elsewhere

TIMINGS_TO_TELL_APART = 8  # prompts that share a batch each seem slow
IN_A_SLOT = ("slot", "running", "server")
NEAREST_FIRST = get_args(Kind)


class Router:
    """For one pass over the queue. It remembers who chose to wait, and changes nothing else."""

    def __init__(self, index: Index, running: Collection[Attempt], elsewhere: Elsewhere) -> None:
        self._index = index
        self._running = running
        self._leased, self._loads = elsewhere
        self._waiting = Counter[Backend]()
        self._short_of_cells: set[Backend] = set()
        """Smaller requests may not slip in there, or a large one would never start."""

    def route(self, ticket: Ticket, backends: list[Backend]) -> Candidate | None:
        """None if the best thing is to wait."""
        if not any(self._has_room(ticket, backend) for backend in backends):
            return None
        if suspects.must_wait(ticket, self._running):
            return None
        shared = self._shared_blocks(ticket)
        candidates = [self._candidate(ticket, backend, shared) for backend in backends]
        roomy = [one for one in candidates if one.fingerprint.tokens < one.backend.profile.context]
        candidates = roomy or candidates
        most = max(one.matched for one in candidates)
        if ticket.call.may_reuse and any(
            one.backend.driver.is_about_to_offer(one, shared, self._leased, most)
            for one in candidates
        ):
            return None

        best = self._best(candidates, shared) if len(candidates) > 1 else candidates[0]
        backend, driver = best.backend, best.backend.driver
        if not self._fits_pool(best) and not self._has_filled(ticket, backend):
            self._short_of_cells.add(backend)
        can_start = self._has_room(ticket, backend) and not driver.is_backlogged(best)
        if backend in self._short_of_cells or not can_start:
            self._waiting[backend] += 1
            return None
        longest = (c.fingerprint.tokens_in(max(c.matches.values(), default=0)) for c in candidates)
        return replace(best, best_anywhere=max(longest))

    def _has_room(self, ticket: Ticket, backend: Backend) -> bool:
        return backend.driver.has_room(self._leased) and not self._has_filled(ticket, backend)

    def _has_filled(self, ticket: Ticket, backend: Backend) -> bool:
        """A key's completions count in full against itself, and as one a request against others."""
        if not backend.load.further_completions:
            return False
        return backend.profile.slots <= sum(
            attempt.ticket.call.completions
            for attempt in self._running
            if attempt.backend is backend and attempt.ticket.user.name == ticket.user.name
        )

    def _shared_blocks(self, ticket: Ticket) -> dict[Attempt, int]:
        """How many blocks the prompt has in common with each running request."""
        return {
            attempt: common_blocks(blocks, theirs)
            for fingerprint in ticket.fingerprints.values()
            if (blocks := fingerprint.blocks)
            for attempt in self._running
            if (theirs := attempt.fingerprint.blocks) and theirs[0] == blocks[0]
        }

    def _candidate(self, ticket: Ticket, backend: Backend, shared: dict[Attempt, int]) -> Candidate:
        driver, identity, may_reuse = (
            backend.driver,
            backend.profile.identity,
            ticket.call.may_reuse,
        )
        fingerprint = ticket.fingerprints.get(identity, NO_FINGERPRINT)
        remote = ticket.remote_matches.get(identity) or RemoteMatches()
        matches = self._index.match(fingerprint.blocks, driver.owners(), remote)
        running = Holder(backend.owner, "running")
        joined = (blocks for attempt, blocks in shared.items() if attempt.backend is backend)
        if driver.shares_running_prompts and (blocks := max(joined, default=0)):
            matches[running] = blocks
        usable = driver.usable(matches, fingerprint, self._leased) if may_reuse else {}
        source = max(usable, key=lambda h: (usable[h], -NEAREST_FIRST.index(h.kind)), default=None)
        predicted = fingerprint.tokens_in(usable[source]) if source else 0
        home, replied = fingerprint.home
        has_blocks = max(usable.values(), default=0) == len(fingerprint.blocks)
        if home == backend.owner and has_blocks and may_reuse:
            predicted = replied  # the last partial block and the reply are only there
        cells = fingerprint.tokens - fingerprint.tokens_in(usable.get(running, 0))
        return Candidate(ticket, backend, fingerprint, matches, source, predicted, cells)

    def _best(self, candidates: list[Candidate], shared: dict[Attempt, int]) -> Candidate:
        """The cache is chosen first, and then the server, if several share that cache."""
        backends, tokens = [one.backend for one in candidates], candidates[0].fingerprint.tokens
        caches = SharedCaches(backends)
        candidates = caches.with_idle_slots_lent(candidates)
        options = {one: self._option(one, backends) for one in candidates}
        lengths = [attempt.fingerprint.tokens_in(blocks) for attempt, blocks in shared.items()]
        best = candidates[planner.choose([*options.values()], tokens, lengths)]
        alike = [c for c in candidates if caches.are_one(c, best) and c.predicted >= best.predicted]
        reply_tokens = fmean(one.backend.load.reply_seconds * options[one].speed for one in alike)
        return alike[planner.soonest([options[one] for one in alike], tokens, reply_tokens)]

    def _option(self, candidate: Candidate, peers: list[Backend]) -> planner.Option:
        backend, load, now = candidate.backend, candidate.backend.load, time.monotonic()
        active, backlog = self._loads.get(backend.owner, (0, 0.0))
        wait = load.backlog(now) + backlog
        if not (self._has_room(candidate.ticket, backend) and self._fits_pool(candidate)):
            turn = (self._waiting[backend] + 1) * load.request_seconds / max(1, load.active)
            wait += max(turn, now - candidate.ticket.arrived)  # a long wait may well go on
        moving = 0.0
        if lender := candidate.lender:
            moving = lender.driver.hand_over_seconds(candidate.predicted) or 0.0
            wait = max(wait, lender.load.backlog(now))
        is_stored = candidate.source is not None and candidate.source.kind not in IN_A_SLOT
        return planner.Option(
            cached=candidate.predicted,
            restored=candidate.predicted if is_stored or lender else 0,
            wait=wait,
            speed=speed_of(backend, peers),
            running=load.active + load.further_completions + active,
            moving=moving,
            churn=load.churn.at(now),
            openings=load.openings.at(now) if candidate.ticket.is_opening else 0,
        )

    def _fits_pool(self, candidate: Candidate) -> bool:
        there = [attempt for attempt in self._running if attempt.backend is candidate.backend]
        return candidate.backend.driver.fits_pool(candidate, there)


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
