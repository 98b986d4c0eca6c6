"""Writes answers of any size a part at a time, so that they hold up nobody else."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import Any

import orjson
from aiohttp import web

SLICE_SECONDS = 0.002
PART_BYTES = 2**18
GAP = b"\0"  # which JSON has only as an escape


class Pace:
    """While Python runs on the event loop, the decode thread waits for the interpreter's lock."""

    def __init__(self, has_company: Callable[[], bool]) -> None:
        self._has_company = has_company
        self.restart()

    def restart(self) -> None:
        self._since = time.thread_time()

    async def rest_if_due(self) -> None:
        worked = time.thread_time() - self._since
        if worked > SLICE_SECONDS:
            await asyncio.sleep(worked if self._has_company() else 0)
            self.restart()


def encode(value: Any) -> Iterator[bytes]:
    """As JSON, where an iterator is a list whose items are made only as they are needed."""
    lists: list[Iterator[Any]] = []

    def put_off(items: Iterator[Any]) -> orjson.Fragment:
        lists.append(items)
        return orjson.Fragment(GAP)

    first, *later = orjson.dumps(value, put_off, orjson.OPT_SERIALIZE_NUMPY).split(GAP)
    yield first
    for items, after in zip(lists, later, strict=True):
        yield b"["
        for number, item in enumerate(items):
            yield b"," if number else b""
            yield from encode(item)
        yield b"]" + after


async def respond(request: web.Request, value: Any, pace: Pace) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    part = bytearray()
    pace.restart()
    try:
        for data in encode(value):
            part += data
            if len(part) > PART_BYTES:
                await response.prepare(request)
                await response.write(part)
                part = bytearray()
            await pace.rest_if_due()
        if not response.prepared:
            return web.Response(body=bytes(part), content_type="application/json")
        await response.write(part)
    except ConnectionError:
        pass  # the reader has left
    except asyncio.CancelledError:
        if response.prepared and request.transport:
            request.transport.abort()  # no error can follow half an answer
        raise
    return response
