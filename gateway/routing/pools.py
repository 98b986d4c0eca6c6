"""Servers that restore each other's slot files are one cache, and any of them can take a turn."""

from gateway.backends.placement import Placement
from gateway.routing.keepers.choice import Keepers


class Pools:
    """Groups the offers for one request."""

    def __init__(self, offers: list[Placement], keepers: Keepers) -> None:
        self._keepers = keepers
        self._reads = {offer: {*keepers.of(offer.backend).owners()} for offer in offers}

    def around(self, offer: Placement) -> list[Placement]:
        """The offers in the same pool, with this one."""
        return [
            other
            for other, reads in self._reads.items()
            if offer.backend.owner in reads and other.backend.owner in self._reads[offer]
        ]

    def lend_idle_slots(self) -> None:
        """Offer the conversation's idle slot to its whole pool, so that a move computes nothing."""
        lendings = filter(self._can_lend, self._reads)
        if lending := max(lendings, key=lambda offer: offer.matched, default=None):
            for offer in self.around(lending):
                if offer.matched < lending.matched:
                    offer.lender = lending.backend
                    offer.source, offer.predicted = lending.source, lending.predicted

    def _can_lend(self, offer: Placement) -> bool:
        """Someone else's slot stays put: all of it would be saved, however little of it matched."""
        is_in_slot = offer.source is not None and offer.source.slot is not None
        return (
            is_in_slot
            and offer.fingerprint.is_own(offer.matched)
            and offer.ticket.may_move
            and not offer.ticket.call.body.get("lora")
            and self._keepers.of(offer.backend).hand_over_seconds(offer.predicted) is not None
        )
