"""One request, from the client's socket to a backend and back. Start at `Relay.serve`."""

import asyncio
import time
from typing import Any

from aiohttp import ClientResponse, web

from engine.drain import Drain
from engine.errors import Json, RequestError
from engine.web import read_json
from gateway.access import USER
from gateway.backends import client
from gateway.backends.client import BackendError
from gateway.backends.fleet import Fleet
from gateway.backends.placement import Placement, Ticket
from gateway.dialects.base import Dialect
from gateway.intake import Intake
from gateway.observe.journal import Entry, Journal
from gateway.responder import Responder
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.keepers.base import SlotTakenError

ATTEMPTS = 3


class Relay:
    def __init__(
        self, intake: Intake, dispatcher: Dispatcher, fleet: Fleet, journal: Journal
    ) -> None:
        self._intake = intake
        self._dispatcher = dispatcher
        self._fleet = fleet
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
                async with self._requests.request():
                    entry.ticket = ticket = await self._intake.ticket(request[USER], call)
                    async with self._dispatcher.admit(ticket):
                        await self._try_backends(ticket, responder, entry)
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

    async def _try_backends(self, ticket: Ticket, responder: Responder, entry: Entry) -> None:
        """A failure is the client's problem only once it has been sent a token."""
        failures = 0
        while True:
            try:
                async with self._dispatcher.place(ticket) as placement:
                    entry.placement = placement
                    await self._forward(placement, responder, entry)
                return
            except SlotTakenError:
                await self._dispatcher.look_again(ticket)
            except BackendError as error:
                backend = ticket.placed.result().backend
                self._fleet.suspect(backend)
                ticket.failed_at.add(backend.name)
                failures += 1
                if responder.has_sent_chunks or failures == ATTEMPTS:
                    raise RequestError(
                        f"The backend {backend.name} failed: {error}", status=502
                    ) from None

    async def _forward(self, placement: Placement, responder: Responder, entry: Entry) -> None:
        call, backend = placement.ticket.call, placement.backend
        async with placement.send() as reply:
            responder.headers["X-Warmslot-Backend"] = backend.name
            if call.dropped_messages:
                responder.headers["X-Warmslot-Dropped-Messages"] = str(call.dropped_messages)
            if call.is_stream:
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
