"""One request, from the client's socket to a backend and back. Start at `Relay.serve`."""

import asyncio
import time
from functools import partial
from typing import Any

from aiohttp import ClientResponse, web

from engine.protocol.drain import Drain
from engine.protocol.errors import Json, RequestError
from engine.protocol.web import read_json
from gateway.backends import client
from gateway.backends.attempt import Placement
from gateway.backends.client import BackendError
from gateway.backends.registry import Registry
from gateway.dialects.base import Dialect
from gateway.http.access import USER
from gateway.http.responder import Responder
from gateway.observe.journal import Entry, Journal
from gateway.routing.intake import Intake
from gateway.routing.retries import Retries


class Relay:
    def __init__(
        self, models: Registry, intake: Intake, attempts: Retries, journal: Journal
    ) -> None:
        self._intake = intake
        self._models = models
        self._attempts = attempts
        self._journal = journal
        self._requests = Drain()

    async def serve(self, kind: type[Dialect], request: web.Request) -> web.StreamResponse:
        with self._journal.entry(request[USER], request.path) as entry:
            dialect = kind(await read_json(request))
            call = dialect.call()
            responder = Responder(request, dialect)
            responder.headers["X-Request-Id"] = entry.id
            heartbeats = asyncio.create_task(responder.keep_alive()) if call.is_stream else None
            try:
                async with self._requests.request(), self._models.loaded(request[USER], call):
                    entry.ticket = ticket = await self._intake.ticket(request[USER], call)
                    forward = partial(self._forward, responder=responder, entry=entry)
                    await self._attempts.run(ticket, forward, lambda: responder.has_sent_chunks)
                return await responder.end()
            except RequestError as error:
                entry.status = error.status
                return await responder.fail(error)
            except ConnectionError:
                raise asyncio.CancelledError from None
            finally:
                if heartbeats:
                    heartbeats.cancel()

    async def drain(self, seconds: float) -> None:
        await self._requests.finish_within(seconds)

    async def _forward(self, placement: Placement, responder: Responder, entry: Entry) -> None:
        entry.placement = placement
        call, backend = placement.ticket.call, placement.backend
        async with placement.send() as reply:
            responder.headers["X-Warmslot-Backend"] = backend.name
            if call.dropped_messages:
                responder.headers["X-Warmslot-Dropped-Messages"] = str(call.dropped_messages)
            if call.is_stream:
                await client.expect_stream(reply)
                await responder.begin()
                await self._relay_stream(reply, placement, responder, entry)
            else:
                whole = await client.read_json(reply)
                for result in whole if isinstance(whole, list) else [whole]:
                    _account(result, placement)
                responder.answer(whole)

    async def _relay_stream(
        self, reply: ClientResponse, placement: Placement, responder: Responder, entry: Entry
    ) -> None:
        has_ended = False
        async for chunks in client.read_events(reply):
            for count, chunk in enumerate(chunks):
                if "error" in chunk:
                    if count:
                        await responder.send(chunks[:count])
                    raise client.as_error(chunk)
                has_ended |= _account(chunk, placement) or _is_finish(chunk)
            await responder.send(chunks)
            if "prompt_progress" not in chunks[-1]:
                entry.tokens_arrived(time.monotonic())
                placement.chunks += len(chunks)
                placement.prefilled()
        if not has_ended:
            raise BackendError("its stream ended early")


def _account(result: Any, placement: Placement) -> bool:
    """Read the usage from a final result, and add what the gateway dropped from the prompt."""
    if not isinstance(result, dict):
        raise BackendError("its answer is not an object")
    placement.backend.driver.translate_reply(result)
    if not placement.usage.read(result):
        return False
    call = placement.ticket.call
    if call.dropped_messages:
        result |= {"truncated": True, "dropped_messages": call.dropped_messages}
    elif call.dropped_tokens:
        result["truncated"] = True
    return True


def _is_finish(chunk: Json) -> bool:
    match chunk:
        case {"choices": [{"finish_reason": str()}, *_]} | {"stop": True}:
            return True
    return False
