"""Servers that restore each other's slot files are one cache, and any of them can take a turn."""

from gateway.backends.attempt import Placement


class Pools:
    """Groups the offers for one request."""

    def __init__(self, offers: list[Placement]) -> None:
        self._reads = {offer: {*offer.backend.driver.peers()} for offer in offers}

    def around(self, offer: Placement) -> list[Placement]:
        """The offers in the same pool, with this one."""
        return [
            other
            for other, reads in self._reads.items()
            if offer.backend in reads and other.backend in self._reads[offer]
        ]

    def lend_idle_slots(self) -> None:
        """Offer the conversation's idle slot to its whole pool, so that a move computes nothing."""
        lendings = filter(self._can_lend, self._reads)
        if lending := max(lendings, key=lambda offer: offer.matched, default=None):
            for offer in self.around(lending):
                if offer.matched < lending.matched:
                    offer.lender, offer.matches = lending.backend, offer.matches | lending.matches
                    offer.source, offer.predicted = lending.source, lending.predicted

    def _can_lend(self, offer: Placement) -> bool:
        """Someone else's slot stays put: all of it would be saved, however little of it matched."""
        is_in_slot = offer.source is not None and offer.source.slot is not None
        return (
            is_in_slot
            and offer.fingerprint.is_own(offer.matched)
            and offer.ticket.may_move
            and not offer.ticket.call.body.get("lora")
            and not offer.ticket.call.has_media
            and offer.backend.driver.hand_over_seconds(offer.predicted) is not None
        )
