"""The helper threads, which render, tokenize and compile, and the users whom they do it for."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from aiohttp import web

from engine.protocol.machine import usable_cores
from engine.protocol.settings import SCOPE_HEADER
from engine.protocol.web import USER_HEADER
from engine.sampling.lanes import Lanes

T = TypeVar("T")

CORES_PER_THREAD = 4  # of one user


def user_of(request: web.Request) -> str:
    return request.headers.get(USER_HEADER) or request.headers.get(SCOPE_HEADER, "")


class Helpers:
    def __init__(self) -> None:
        self.replying = Counter[str]()
        """Each user's requests that are with the decode thread."""
        self._lanes = Lanes("helper", max(2, usable_cores() // CORES_PER_THREAD))

    async def run(self, request: web.Request, work: Callable[[], T]) -> T:
        user = user_of(request)
        # The one rival is the decode thread, which needs the interpreter's lock too.
        rivals = int(len(self.replying) > (user in self.replying))
        return await asyncio.wrap_future(self._lanes.submit(user, work, rivals=rivals))

    @contextmanager
    def replying_to(self, user: str) -> Iterator[None]:
        self.replying[user] += 1
        try:
            yield
        finally:
            self.replying -= Counter([user])
