"""A request that is given up on may still be on its way, and must not land in another's slot."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress

from engine.protocol.errors import RequestError
from gateway.backends.attempt import Attempt
from gateway.backends.client import BackendError
from gateway.backends.llama_server.server import Server

LONGEST_WAY_SECONDS = 10.0
LOOK_AGAIN_SECONDS = 0.05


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
