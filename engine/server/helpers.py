"""The helper threads, which render, tokenize and compile, and the users whom they do it for."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from aiohttp import web

from engine.protocol.settings import SCOPE_HEADER
from engine.sampling.lanes import Lanes

T = TypeVar("T")

USER_HEADER = "X-Warmslot-User"
THREADS_PER_USER = 2


def user_of(request: web.Request) -> str:
    return request.headers.get(USER_HEADER) or request.headers.get(SCOPE_HEADER, "")


class Helpers:
    def __init__(self) -> None:
        self.replying = Counter[str]()
        """Each user's requests that are with the decode thread."""
        self._lanes = Lanes("helper", THREADS_PER_USER)

    async def run(self, request: web.Request, work: Callable[[], T]) -> T:
        user = user_of(request)
        rivals = len(self.replying) - (user in self.replying)
        return await asyncio.wrap_future(self._lanes.submit(user, work, rivals=rivals))

    @contextmanager
    def replying_to(self, user: str) -> Iterator[None]:
        self.replying[user] += 1
        try:
            yield
        finally:
            self.replying -= Counter([user])
