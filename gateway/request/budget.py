"""The memory that requests hold, and their long computations. Both are counted by key."""

import asyncio
import resource
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import psutil

from engine.protocol.errors import RequestError
from engine.protocol.settings import MAX_BODY_BYTES
from gateway.request import allocator

MIB = 2**20
BUDGET_BYTES = 640 * MIB
LARGE_BYTES = 2 * MIB  # a request that holds more is worked on in a thread
LARGE_PART = 0.8  # of the budget. The rest is for small requests alone
KEY_PART = 0.75  # of what the other keys have left
OWN_BYTES = MIB  # which a key may hold whatever the others do
ADDRESSES_PER_BYTE = 4  # orjson reserves far more than it touches, and may crash if it cannot
COLLECT_AFTER_BYTES = 32 * MIB
# Parsing holds everyone up. So while others are about, a key's huge bodies are spaced out.
HUGE_BODY_BYTES = 8 * MIB
COMPANY_SECONDS = 10.0
BODY_BYTES_PER_SECOND = 16 * MIB
UNWIND_SECONDS = 0.01  # for the request's last frames to go

P = ParamSpec("P")
T = TypeVar("T")


class NoMemoryError(RequestError):
    pass


@dataclass
class Charge:
    """What one request holds."""

    budget: "Budget"
    key: str
    size: int = 0
    is_open: bool = True


_current = ContextVar[Charge | None]("charge", default=None)


class Budget:
    def __init__(self, size: int = BUDGET_BYTES) -> None:
        self.held = 0
        self.most_for_one = int(size * LARGE_PART * KEY_PART)
        self.turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._size = size
        self._by_key = Counter[str]()
        self._next_huge_at: dict[str, float] = {}
        self._latest_key: str | None = None
        self._company_until = 0.0
        self._uncollected = self._least_unexplained = 0

    @contextmanager
    def account(self, key: str) -> Iterator[None]:
        """Within the block, this module's functions act on behalf of this key."""
        if self._latest_key not in (None, key):
            self._company_until = time.monotonic() + COMPANY_SECONDS
        self._latest_key = key
        token = _current.set(charge := Charge(self, key))
        try:
            yield
        finally:
            _current.reset(token)
            charge.is_open = False  # for the tasks that it has started, which may outlive it
            self.held -= charge.size
            self._by_key[key] -= charge.size
            if charge.size > LARGE_BYTES:
                self._collect_after(charge.size)

    def pause_before(self, key: str, body_bytes: int) -> float:
        """The seconds to wait before reading it. Those who wait together go on together."""
        now = time.monotonic()
        if body_bytes < HUGE_BODY_BYTES or now > self._company_until:
            return 0.0
        if (due := self._next_huge_at.get(key, 0.0)) > now:
            return due - now
        self._next_huge_at[key] = now + min(body_bytes, MAX_BODY_BYTES) / BODY_BYTES_PER_SECOND
        return 0.0

    def grow(self, charge: Charge, more: int) -> None:
        if not more:
            return
        own, is_large = self._by_key[charge.key], charge.size + more > LARGE_BYTES
        left = self._size * (LARGE_PART if is_large else 1) - (self.held - own)
        is_capped = is_large and not _has_addresses_for(self.held + more)
        if is_capped and self.held == charge.size:
            message = "The gateway's limit on memory is too low for a request of this size."
            raise NoMemoryError(message, status=413)
        if is_capped or own + more > max(OWN_BYTES, left * KEY_PART):
            message = "The gateway has no memory to spare for a request of this size just now."
            raise NoMemoryError(message, status=503, retry_after=1)
        charge.size += more
        self._by_key[charge.key] += more
        self.held += more

    def _collect_after(self, freed: int) -> None:
        """An error's traceback keeps a body in a cycle, and Python goes by objects, not bytes."""
        self._uncollected += freed
        if self._uncollected >= COLLECT_AFTER_BYTES:
            self._uncollected = 0
            asyncio.get_running_loop().call_later(UNWIND_SECONDS, self._collect)

    def _collect(self) -> None:
        """It stops the loop for a moment, so it is left out while the process is not growing."""
        if self._unexplained() > self._least_unexplained + COLLECT_AFTER_BYTES:
            allocator.release()
            self._least_unexplained = self._unexplained()

    def _unexplained(self) -> int:
        return int(psutil.Process().memory_info().rss) - self.held


def hold_body(size: int) -> None:
    """Count memory against the request until it ends. A body within the limits fits if alone."""
    if (charge := _current.get()) and charge.is_open:
        charge.budget.grow(charge, min(size, charge.budget.most_for_one - charge.size))


def hold_reply(size: int) -> None:
    """Like `hold_body`, for what no other limit bounds."""
    if (charge := _current.get()) and charge.is_open:
        if charge.size + size > (most := charge.budget.most_for_one):
            raise NoMemoryError(
                f"The request and its reply need over {most >> 20} MiB of memory. Stream the "
                "reply, or ask for less at once.",
                status=413,
            )
        charge.budget.grow(charge, size)


def passing() -> AbstractContextManager[None]:
    """What is held within the block is given back at its end."""
    charge = _current.get()
    return charge.budget.account(charge.key) if charge else nullcontext()


def is_large() -> bool:
    charge = _current.get()
    return charge is not None and charge.size > LARGE_BYTES


async def aside(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Work that grows with the request. A large one's runs in a thread, one at a time for a key."""
    charge = _current.get()
    if charge is None or charge.size <= LARGE_BYTES:
        return work(*args, **kwargs)
    async with charge.budget.turns[charge.key]:
        running = asyncio.create_task(asyncio.to_thread(work, *args, **kwargs))
        try:
            return await asyncio.shield(running)
        finally:  # a thread cannot be cancelled, so hanging up must not free its turn or its memory
            await asyncio.gather(running, return_exceptions=True)


def _has_addresses_for(size: int) -> bool:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return True
    return bool(psutil.Process().memory_info().vms + size * ADDRESSES_PER_BYTE <= limit)
