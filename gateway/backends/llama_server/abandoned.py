"""A request that is given up on may still be on its way, and must not land in another's slot."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from aiohttp import ClientResponse

from engine.protocol.errors import RequestError
from gateway.backends.attempt import Attempt
from gateway.backends.client import BackendError
from gateway.backends.llama_server.server import Server

LONGEST_WAY_SECONDS = 10.0
LOOK_AGAIN_SECONDS = 0.05
LOOKS_AFTER_HANG_UP, BETWEEN_LOOKS_SECONDS = 10, 0.01  # each look also waits for a decode step


@contextmanager
def if_abandoned(
    server: Server,
    attempt: Attempt,
    slots: Collection[int],
    wait_for: Callable[[asyncio.Future[None]], None],
) -> Iterator[None]:
    """Surrounds the sending. `wait_for` is given what ends once the server has the request."""
    deadline = time.monotonic() + LONGEST_WAY_SECONDS
    try:
        yield
    except (RequestError, BackendError):  # the server has answered, or has gone
        raise
    except BaseException:
        if server.tenants.may_mix and attempt.outcome.is_prefilling:
            wait_for(asyncio.create_task(_arrival(server, slots, deadline)))
        raise


async def hang_up(server: Server, reply: ClientResponse, slot: int | None) -> None:
    """Wait until the server has noticed, or it would give the chat's next turn another slot."""

    async def running() -> set[int]:
        seen = await server.api.slots()
        return {one.task for one in seen if one.is_busy and slot in (None, one.number)}

    with suppress(BackendError):
        tasks = await running()
        reply.close()
        for _ in range(LOOKS_AFTER_HANG_UP if tasks else 0):
            await asyncio.sleep(BETWEEN_LOOKS_SECONDS)
            if tasks - await running():
                return


async def _arrival(server: Server, slots: Collection[int], deadline: float) -> None:
    """Whatever is sent to a busy slot waits its turn, so it is enough that one has started."""
    first = None
    with suppress(BackendError):
        while time.monotonic() < deadline:
            seen = [slot for slot in await server.api.slots() if slot.number in slots]
            first = seen if first is None else first
            if seen != first or any(slot.is_busy for slot in seen):
                return
            await asyncio.sleep(LOOK_AGAIN_SECONDS)
