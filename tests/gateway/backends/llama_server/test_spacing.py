from types import SimpleNamespace

import pytest

from gateway.backends.llama_server.spacing import Spacing


def taught(seconds_by_slots, *, prefilling=()):
    """Each set of slots streams 20 tokens in each, which takes that many seconds."""
    spacing, now = Spacing(), 0
    for slots, seconds in seconds_by_slots.items():
        busy = {n: SimpleNamespace(chunks=0, is_prefilling=n in prefilling) for n in slots}
        spacing.watch(busy, now)
        for reply in busy.values():
            reply.chunks = 20
        now += seconds
        spacing.watch({}, now)
    return spacing


def slowdowns(spacing, busy, now=10):
    return [spacing.slowdown(slot, busy, now) for slot in range(4) if slot not in busy]


def test_replies_are_kept_apart_where_a_batch_is_slower():
    spacing = taught({(0, 1): 3, (2,): 1})
    assert slowdowns(spacing, busy=[0]) == pytest.approx([0.5, 0, 0.5])
    assert slowdowns(spacing, busy=[]) == pytest.approx([0, 0.5, 0, 0.5])


def test_replies_are_kept_together_where_a_batch_is_faster():
    spacing = taught({(0, 1): 1, (0, 2): 2})
    assert slowdowns(spacing, busy=[1]) == pytest.approx([0, 0, 1])
    assert not any(slowdowns(spacing, busy=[]))


def test_slots_apart_are_tried_once_a_batch_has_been_timed():
    assert not any(slowdowns(taught({(0,): 1}), busy=[0]))
    assert [*map(bool, slowdowns(taught({(0, 1): 1}), busy=[0]))] == [True, False, True]


def test_a_stretch_with_a_prompt_in_it_is_not_timed():
    assert not any(slowdowns(taught({(0, 1): 9, (2,): 1}, prefilling=[1]), busy=[0]))


def test_what_was_learnt_lapses():
    assert not any(slowdowns(taught({(0, 1): 3, (2,): 1}), busy=[0], now=3600))
