import asyncio
import contextvars
import threading
from contextlib import ExitStack

import pytest

from engine.protocol.errors import RequestError
from gateway.request import budget
from gateway.request.budget import MIB, Budget, aside, hold_body, hold_reply, passing


def fill(stack, shared, key, size):
    """Opens requests of that size until one is refused. Returns how many were not."""
    for count in range(10_000):
        stack.enter_context(shared.account(key))
        try:
            hold_body(size)
        except RequestError as error:
            assert (error.status, error.retry_after) == (503, 1)
            return count
    raise AssertionError("the budget has no end")


async def test_each_key_leaves_room_for_the_next_and_small_requests_always_pass():
    shared = Budget()
    with ExitStack() as stack:
        assert [fill(stack, shared, key, 20 * MIB) for key in "abcd"] == [19, 4, 1, 1]
        assert fill(stack, shared, "a", MIB) > 0
        assert all(fill(stack, shared, str(key), MIB // 2) >= 2 for key in range(20))
        assert shared.held <= budget.BUDGET_BYTES + 20 * budget.OWN_BYTES
    assert shared.held == 0


@pytest.mark.parametrize(("keys", "waits"), [("aa", False), ("ba", True)])
def test_huge_bodies_are_spaced_out_only_while_others_are_about(keys, waits):
    shared = Budget()
    for key in keys:
        with shared.account(key):
            assert shared.pause_before(key, MIB) == 0
    first, second = (shared.pause_before("a", 60 * MIB) for _ in range(2))
    assert first == 0 and (second > 0) == waits
    assert shared.pause_before("a", MIB) == shared.pause_before("b", 60 * MIB) == 0


async def test_any_body_fits_alone_but_not_any_reply():
    shared = Budget()
    with shared.account("a"):
        hold_body(2**40)
        assert shared.held == shared.most_for_one
    with shared.account("a"), pytest.raises(RequestError, match="Stream the reply") as refused:
        hold_reply(shared.most_for_one + 1)
    assert refused.value.status == 413


async def test_what_is_held_in_passing_or_after_the_end_is_not_kept():
    shared = Budget()
    with shared.account("a"):
        with passing():
            hold_reply(5)
            assert shared.held == 5
        assert shared.held == 0
        later = contextvars.copy_context()
    later.run(hold_reply, 5)
    assert shared.held == 0


async def test_a_keys_large_requests_take_turns_in_a_thread_even_if_their_clients_leave():
    shared, begun, may_end = Budget(), [], threading.Event()

    async def request(key, size, work):
        with shared.account(key):
            hold_body(size)
            return await aside(work)

    def long_work():
        begun.append(True)
        may_end.wait(60)

    first, second = (asyncio.create_task(request("a", 9 * MIB, long_work)) for _ in "12")
    try:
        while not begun:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        first.cancel()
        assert await request("b", 9 * MIB, threading.get_ident) != threading.get_ident()
        assert await request("a", 1000, threading.get_ident) == threading.get_ident()
        assert (len(begun), shared.held) == (1, 18 * MIB)
    finally:
        may_end.set()
    await second
    assert first.cancelled() and shared.held == 0
