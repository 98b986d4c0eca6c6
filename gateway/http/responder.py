"""The client's side of a request: its headers, its heartbeats and its end."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson
from aiohttp import web

from engine.protocol.errors import Json, RequestError
from engine.protocol.web import STEP_BYTES, json_response
from gateway.dialects.base import Dialect
from gateway.request.budget import is_large

HEADERS_WAIT_SECONDS = 10.0  # until then, an error can still have its own HTTP status
HEARTBEAT_SECONDS = 5.0
MAX_UNREAD_BYTES = 8 * 2**20


class Responder:
    """Never waits for the client, so that a slow reader holds no slot longer than a fast one."""

    def __init__(self, request: web.Request, dialect: Dialect) -> None:
        self.headers: dict[str, str] = {}
        self.has_sent_chunks = False
        self._request = request
        self._dialect = dialect
        self._stream: web.StreamResponse | None = None
        self._whole: Any = None
        self._heartbeat_due = time.monotonic() + HEADERS_WAIT_SECONDS

    async def keep_alive(self) -> None:
        with suppress(ConnectionError):
            while True:
                # Accepting the request brings the next heartbeat forward, so never sleep too long.
                await asyncio.sleep(min(HEARTBEAT_SECONDS, self._heartbeat_due - time.monotonic()))
                if time.monotonic() >= self._heartbeat_due:
                    await self.begin()
                    await self._write(self._dialect.heartbeat())

    async def begin(self) -> None:
        if self._stream is not None:
            return
        content = {"Content-Type": self._dialect.stream_type, "Cache-Control": "no-cache"}
        self._stream = web.StreamResponse(
            headers=self.headers | content | {"X-Accel-Buffering": "no"}
        )
        self._transport().set_write_buffer_limits(high=2**30)
        await self._stream.prepare(self._request)
        self._heartbeat_due = time.monotonic() + HEARTBEAT_SECONDS
        await self._write(self._dialect.start())

    async def send(self, chunks: list[Json]) -> None:
        self.has_sent_chunks = True
        await self._write(b"".join(map(self._dialect.events, chunks)))

    def answer(self, whole: Any) -> None:
        self._whole = self._dialect.reply(whole)

    async def end(self) -> web.StreamResponse:
        if self._stream is None:
            if is_large():
                return await self._send_in_steps()
            return json_response(self._whole, headers=self.headers)
        await self._stream.write_eof(self._dialect.end())
        return self._stream

    async def fail(self, error: RequestError) -> web.StreamResponse:
        if self._stream is None:
            return refusal(self._dialect, error, self.headers)
        await self._stream.write_eof(self._dialect.error_event(error))
        return self._stream

    async def _send_in_steps(self) -> web.StreamResponse:
        """So no second copy is made. Its slot is free by now, so this may wait for the client."""
        response = web.StreamResponse(headers=self.headers | {"Content-Type": "application/json"})
        await response.prepare(self._request)
        step = bytearray()
        for piece in _pieces(self._whole):
            step += piece
            if len(step) >= STEP_BYTES // 4:
                await response.write(bytes(step))
                await asyncio.sleep(0)
                step.clear()
        await response.write_eof(bytes(step))
        return response

    async def _write(self, data: bytes) -> None:
        transport = self._transport()
        if transport.get_write_buffer_size() > MAX_UNREAD_BYTES:
            transport.abort()
            raise ConnectionResetError("the client has stopped reading")
        if data and self._stream is not None:
            self._heartbeat_due = time.monotonic() + HEARTBEAT_SECONDS
            await self._stream.write(data)

    def _transport(self) -> asyncio.Transport:
        """Writing to a closed one raises aiohttp's ClientError, which would blame the backend."""
        transport = self._request.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError("the client has gone")
        return transport


def _pieces(value: Any) -> Iterator[bytes]:
    if value and isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + orjson.dumps(key) + b":"
            yield from _pieces(item)
        yield b"}"
    elif value and isinstance(value, list) and not isinstance(value[0], int | float | str):
        for number, item in enumerate(value):
            yield b"," if number else b"["
            yield from _pieces(item)
        yield b"]"
    else:
        yield orjson.dumps(value)


def refusal(
    dialect: Dialect | type[Dialect], error: RequestError, headers: dict[str, str]
) -> web.Response:
    retry = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    return json_response(dialect.error_body(error), error.status, headers | retry)
