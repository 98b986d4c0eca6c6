"""A turn waits for its conversation while another replica is saving it, and no longer."""

import time
from types import SimpleNamespace

from engine.protocol.blocks import chain, root_hash
from engine.protocol.tokens import as_tokens
from gateway.backends.attempt import Candidate, Ticket
from gateway.backends.backend import Backend
from gateway.backends.llama_server.slots import Slots
from gateway.backends.profile import Profile
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import RemoteMatches

BACKEND = Backend("a", None, Profile("llama-server", "model", "model", "identity", slots=1))
SLOTS = Slots(SimpleNamespace(backend=BACKEND, name="a"))
FREE, SAVING, RUNNING = (
    frozenset([SLOTS.lease_name(0), SLOTS.running_mark(0)][:count]) for count in range(3)
)
SECOND_TURN = Fingerprint(chain(root_hash("model", ""), as_tokens(range(64 * 12))), 900, (800, 900))
SYSTEM_PROMPT, FIRST_TURN = 9, 11


def waits(then, now, *, seen=FIRST_TURN, known=FIRST_TURN, seconds=0):
    """`then` is what was leased at the look-up."""
    slot = SLOTS.holder(0)
    remote_matches = {"identity": RemoteMatches({slot: seen})}
    ticket = Ticket(None, "model", None, None, remote_matches=remote_matches, leased=then)
    ticket.looked_up = time.monotonic() - seconds
    candidate = Candidate(ticket, BACKEND, SECOND_TURN, {slot: known}, None, 0)
    return SLOTS.is_saved_elsewhere(candidate, now, SYSTEM_PROMPT)


def test_a_turn_waits_for_a_slot_that_is_being_saved_but_not_for_one_that_runs():
    assert waits(SAVING, SAVING)
    assert not waits(FREE, FREE) and not waits(RUNNING, RUNNING) and not waits(SAVING, FREE)


def test_a_turn_waits_for_the_next_look_up_if_its_slot_has_been_reused_since_the_last():
    assert waits(FREE, RUNNING) and waits(SAVING, RUNNING)
    assert waits(FREE, FREE, known=SYSTEM_PROMPT)


def test_a_turn_that_gets_no_further_look_up_stops_waiting():
    assert not waits(SAVING, SAVING, seconds=60)


def test_nobody_waits_for_a_slot_that_has_nothing_more():
    assert not waits(SAVING, SAVING, seen=SYSTEM_PROMPT, known=SYSTEM_PROMPT)
