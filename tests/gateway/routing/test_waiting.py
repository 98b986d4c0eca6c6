"""A turn waits for its conversation while another replica may be saving it, but not for ever."""

import pytest

from engine.cache.blocks import chain, root_hash
from engine.tokens import as_tokens
from gateway.backends.backend import Backend
from gateway.backends.profile import Profile
from gateway.routing.fingerprints import Fingerprint
from gateway.routing.index import Index, Sighting
from gateway.routing.keepers.files import FileKeeper
from gateway.routing.keepers.pinned import Slots
from gateway.routing.ledger import Ledger
from gateway.routing.ticket import Placement, Ticket

BACKEND = Backend("a", None, Profile("llama-server", "model", "model", "identity"))
KEEPER = FileKeeper(BACKEND, Slots(Index(), Ledger()), None, None)
SECOND_TURN = Fingerprint(
    chain(root_hash("model", ""), as_tokens(range(64 * 12))), 5100, (5000, 5100)
)
SYSTEM_PROMPT, FIRST_TURN = 9, 11


def waits(*, seen, known, is_leased, times=(0,)):
    slot = KEEPER.holder(2)
    ticket = Ticket(None, "model", None, None, sightings={"identity": Sighting({slot: seen})})
    leased = {KEEPER.leases()[2]} if is_leased else set()
    offers = (
        Placement(ticket, BACKEND, SECOND_TURN, {slot: known}, None, 0, started=later)
        for later in (ticket.arrived + 60 + time for time in times)
    )
    return [KEEPER.is_about_to_offer(offer, {}, leased, SYSTEM_PROMPT) for offer in offers]


@pytest.mark.parametrize(("is_leased", "expected"), [(True, True), (False, False)])
def test_a_turn_waits_for_its_slot_only_while_that_is_leased(is_leased, expected):
    assert waits(seen=FIRST_TURN, known=FIRST_TURN, is_leased=is_leased) == [expected]


def test_a_turn_looks_again_if_its_slot_was_reused_after_the_look_up():
    assert waits(seen=FIRST_TURN, known=SYSTEM_PROMPT, is_leased=False) == [True]


def test_the_wait_lasts_about_as_long_as_computing_would():
    answers = waits(seen=FIRST_TURN, known=FIRST_TURN, is_leased=True, times=(0, 4, 6))
    assert answers == [True, True, False]


def test_nobody_waits_for_a_slot_that_has_nothing_more():
    assert waits(seen=SYSTEM_PROMPT, known=SYSTEM_PROMPT, is_leased=True) == [False]
