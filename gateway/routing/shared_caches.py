"""Servers that restore each other's slot files are one cache, and any of them can take a turn."""

from dataclasses import replace

from gateway.backends.attempt import Candidate
from gateway.backends.backend import Backend


class SharedCaches:
    def __init__(self, backends: list[Backend]) -> None:
        self._reads = {backend: {*backend.driver.peers()} for backend in backends}

    def are_one(self, first: Candidate, second: Candidate) -> bool:
        reads = self._reads
        return first.backend in reads[second.backend] and second.backend in reads[first.backend]

    def with_idle_slots_lent(self, candidates: list[Candidate]) -> list[Candidate]:
        """A server can have the conversation's idle slot from a peer, and so compute nothing."""
        best = max(filter(_can_lend, candidates), key=lambda one: one.matched, default=None)
        return [
            _borrowing(one, best)
            if best and one.matched < best.matched and self.are_one(one, best)
            else one
            for one in candidates
        ]


def _can_lend(candidate: Candidate) -> bool:
    """Someone else's slot stays put: all of it would be saved, however little of it matched."""
    ticket, source = candidate.ticket, candidate.source
    return (
        source is not None
        and source.kind == "slot"
        and candidate.fingerprint.is_own(candidate.matched)
        and ticket.may_move
        and not (ticket.call.adapters or ticket.call.has_media)
        and candidate.backend.driver.hand_over_seconds(candidate.predicted) is not None
    )


def _borrowing(borrower: Candidate, lender: Candidate) -> Candidate:
    return replace(
        borrower,
        lender=lender.backend,
        matches=borrower.matches | lender.matches,
        source=lender.source,
        predicted=lender.predicted,
    )
