"""One request, from the client's socket to a backend and back. Start at `Relay.serve`."""

import asyncio
import time
from functools import partial
from typing import Any

from aiohttp import web

from engine.protocol.drain import Drain
from engine.protocol.errors import Json, RequestError
from engine.protocol.web import read_json
from gateway.auth.callers import USER
from gateway.backends.attempt import Attempt
from gateway.backends.client import Arrivals, BackendError
from gateway.dialects.base import Dialect
from gateway.http.responder import Responder
from gateway.observe.journal import Entry, Journal
from gateway.request.budget import aside
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.intake import Intake
from gateway.routing.retries import Retries


class Relay:
    def __init__(
        self,
        intake: Intake,
        dispatcher: Dispatcher,
        retries: Retries,
        journal: Journal,
    ) -> None:
        self._intake = intake
        self._dispatcher = dispatcher
        self._retries = retries
        self._journal = journal
        self._requests = Drain()

    async def serve(self, kind: type[Dialect], request: web.Request) -> web.StreamResponse:
        with self._journal.entry(request[USER], request.path) as entry:
            dialect = await kind.open(await read_json(request), request)
            call = await aside(dialect.call)
            responder = Responder(request, dialect)
            responder.headers["X-Request-Id"] = entry.id
            heartbeats = asyncio.create_task(responder.keep_alive()) if call.is_stream else None
            try:
                async with self._requests.request(), self._dispatcher.loaded(request[USER], call):
                    entry.ticket = ticket = await self._intake.ticket(request[USER], call)
                    forward = partial(self._forward, responder=responder, entry=entry)
                    await self._retries.run(ticket, forward, lambda: responder.has_sent_chunks)
                await dialect.close()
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

    async def _forward(self, attempt: Attempt, responder: Responder, entry: Entry) -> None:
        entry.attempt = attempt
        driver = attempt.backend.driver
        if attempt.ticket.call.is_stream:
            async with driver.stream(attempt) as arrivals:
                responder.headers |= _headers(attempt)
                await responder.begin()
                await self._relay_stream(arrivals, attempt, responder, entry)
        else:
            whole = await driver.answer(attempt)
            responder.headers |= _headers(attempt)
            for result in whole if isinstance(whole, list) else [whole]:
                _account(result, attempt)
            await aside(responder.answer, whole)

    async def _relay_stream(
        self, arrivals: Arrivals, attempt: Attempt, responder: Responder, entry: Entry
    ) -> None:
        has_ended, outcome = False, attempt.outcome
        async for chunks in arrivals:
            for chunk in chunks:
                has_ended |= _account(chunk, attempt) or _is_finish(chunk)
            await responder.send(chunks)
            if "prompt_progress" not in chunks[-1]:
                entry.tokens_arrived(time.monotonic())
                if outcome.is_prefilling:
                    self._dispatcher.note_first_token(attempt)
                outcome.chunks += len(chunks)
        if not has_ended:
            raise BackendError("its stream ended early")


def _headers(attempt: Attempt) -> dict[str, str]:
    headers = {"X-Warmslot-Backend": attempt.backend.name}
    if dropped := attempt.ticket.call.dropped_messages:
        headers["X-Warmslot-Dropped-Messages"] = str(dropped)
    return headers


def _account(result: Any, attempt: Attempt) -> bool:
    """Read the usage from a final result, and add what the gateway dropped from the prompt."""
    if not isinstance(result, dict):
        raise BackendError("its answer is not an object")
    attempt.backend.driver.translate_reply(result)
    if not attempt.outcome.usage.read(result, attempt.reservation.primed):
        return False
    call = attempt.ticket.call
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
