from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.protocol.survey import Memory
from gateway.backends.local.residency import Applicant, Resident, Room, Swap, next_swap, share_for


def ram(size):
    return Memory(ram=size)


def room(size=100, gpu=0, most=9):
    return Room(Memory(ram=size, gpu=gpu), most)


def swap(size, residents, within=None, waited=0.0):
    return next_swap(
        [Applicant("new", ram(size), 100.0)], residents, within or room(), 100 + waited
    )


OLD, RECENT = Resident("old", ram(40), last_used=1), Resident("recent", ram(40), last_used=2)


def test_a_model_that_fits_unloads_nothing():
    assert swap(20, [OLD, RECENT]) == Swap(load="new")


@pytest.mark.parametrize(("size", "within"), [(21, room()), (1, room(most=2))])
def test_the_least_recently_used_makes_room(size, within):
    assert swap(size, [RECENT, OLD], within) == Swap(unload=["old"])


def test_gpu_memory_counts_apart_from_ram():
    on_card, wanted = Resident("card", Memory(gpu=20), last_used=5), Memory(gpu=10)
    applicants = [Applicant("new", wanted, 0)]
    assert next_swap(applicants, [OLD, on_card], room(gpu=24), 0) == Swap(unload=["card"])


def test_no_more_go_than_must():
    small = Resident("small", ram(5), last_used=0)
    assert swap(50, [small, OLD, RECENT]) == Swap(unload=["old"])
    assert swap(90, [small, OLD, RECENT]) == Swap(unload=["old", "recent"])


@pytest.mark.parametrize("reason", ["is_busy", "is_pinned"])
def test_an_idle_model_goes_before_a_busy_or_pinned_one(reason):
    assert swap(30, [replace(OLD, **{reason: True}), RECENT]) == Swap(unload=["recent"])


def test_a_busy_model_has_its_turn_and_is_then_drained():
    busy = [replace(OLD, is_busy=True, load_seconds=4)]
    assert swap(70, busy, waited=11) == Swap()
    assert swap(70, busy, waited=12) == Swap(drain=["old"])
    assert swap(70, [replace(busy[0], ready_at=105)], waited=12) == Swap()
    assert swap(70, [replace(busy[0], ready_at=None)], waited=1e6) == Swap()


def test_a_small_model_passes_a_large_one_only_until_that_is_overdue():
    applicants = [Applicant("small", ram(10), 1), Applicant("large", ram(90), 0)]
    busy = [replace(OLD, is_busy=True)]
    assert next_swap(applicants, busy, room(), 2) == Swap(load="small")
    assert next_swap(applicants, busy, room(), 3) == Swap(drain=["old"])


def test_a_model_that_is_already_leaving_spares_the_others():
    assert swap(30, [OLD, replace(RECENT, is_stopping=True)]) == Swap()


def test_a_model_larger_than_the_machine_is_tried_alone():
    assert swap(500, [OLD]) == Swap(unload=["old"])
    assert swap(500, []) == Swap(load="new")


def test_what_is_spare_is_divided_among_those_that_fit_together():
    assert share_for(ram(10), [], [ram(30), ram(95)], room()) == (ram(40), 2)
    assert share_for(ram(30), [ram(40)], [ram(95)], room()) == (ram(60), 2)
    assert share_for(ram(10), [], [ram(30)], room(most=1)) == (ram(100), 1)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.randoms())
def test_models_that_fit_together_never_swap_whatever_their_order(sizes, random):
    absent, within, shares = [*map(ram, sizes)], room(sum(sizes) + random.randrange(100)), []
    random.shuffle(absent)
    while absent:
        least = absent.pop()
        assert within.holds([*shares, least])
        shares.append(share_for(least, shares, absent, within)[0])
    assert within.holds(shares)
