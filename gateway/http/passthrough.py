"""An upstream's audio routes, relayed as they are. Its administrative ones are not."""

import asyncio
import email

from aiohttp import web

from engine.protocol.errors import Json, RequestError
from engine.protocol.web import read_body, read_json
from gateway.auth.callers import USER
from gateway.backends import client
from gateway.backends.attempt import Attempt, Ticket
from gateway.backends.client import BackendError
from gateway.backends.registry import Registry
from gateway.observe.journal import Journal
from gateway.request.calls import AUDIO, Call
from gateway.routing.intake import FORBIDDEN_FIELDS
from gateway.routing.retries import Retries


class Passthrough:
    def __init__(self, registry: Registry, retries: Retries, journal: Journal) -> None:
        self._registry = registry
        self._retries = retries
        self._journal = journal

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self.serve) for path in AUDIO]

    async def serve(self, request: web.Request) -> web.StreamResponse:
        user = request[USER]
        with self._journal.entry(user, request.path) as entry:
            fields = await _fields(request)
            if forbidden := FORBIDDEN_FIELDS & fields.keys():
                raise RequestError(f"{min(forbidden)}: may not be set", param=min(forbidden))
            call = Call(request.path, {"model": fields.get("model")})
            response = web.StreamResponse()

            async def relay(attempt: Attempt) -> None:
                entry.attempt = attempt
                await _relay(request, response, attempt)

            async with self._registry.loaded(user, call):
                entry.ticket = Ticket(user, self._registry.resolve_call(user, call), call, None)
                await self._retries.run(entry.ticket, relay)
            return response


async def _fields(request: web.Request) -> Json:
    if request.content_type != "multipart/form-data":
        return await read_json(request)
    # aiohttp can parse a form or keep its bytes, but not both.
    header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode(errors="replace")
    body = await read_body(request)
    form = await asyncio.to_thread(email.message_from_bytes, header + body)
    parts = (part for part in form.walk() if not part.get_filename())
    return {str(p.get_param("name", header="content-disposition")): p.get_payload() for p in parts}


async def _relay(request: web.Request, response: web.StreamResponse, attempt: Attempt) -> None:
    backend = attempt.backend
    content = {"Content-Type": request.headers.get("Content-Type", "application/json")}
    try:
        async with backend.client.open(
            "POST", request.path, await request.read(), headers=content
        ) as reply:
            is_json = reply.content_type == "application/json"
            if is_json:
                await client.read_json(reply)  # which raises what it says, if that is a refusal
            response.headers.update(
                {"Content-Type": reply.content_type, "X-Warmslot-Backend": backend.name}
            )
            await response.prepare(request)
            await response.write(await reply.read() if is_json else b"")
            async for data in reply.content.iter_any():
                await response.write(data)
    except BackendError:  # which a write to a client that has left also becomes
        if not response.prepared:
            raise
        if request.transport:
            request.transport.abort()  # the only way left to say that the body is incomplete
