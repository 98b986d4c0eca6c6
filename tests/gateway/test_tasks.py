import asyncio
import time

import pytest

from gateway.tasks import timeout_while_awake


async def test_a_stall_of_our_own_is_not_a_timeout():
    steps = 0
    async with timeout_while_awake(0.05):
        time.sleep(0.1)  # noqa: ASYNC251
        for _ in range(3):
            steps += await asyncio.sleep(0, 1)
    assert steps == 3


async def test_silence_is_a_timeout():
    with pytest.raises(TimeoutError):
        async with timeout_while_awake(0.05):
            await asyncio.Event().wait()
