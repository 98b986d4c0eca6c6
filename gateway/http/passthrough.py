"""An upstream's audio routes, relayed as they are. Its administrative ones are not."""

import email

import orjson
from aiohttp import web

from engine.protocol.errors import Json, RequestError
from engine.protocol.web import parse_json, read_body
from gateway.auth.callers import USER
from gateway.backends import client
from gateway.backends.attempt import Attempt, Ticket
from gateway.backends.client import BackendError
from gateway.backends.registry import Registry
from gateway.observe.journal import Journal
from gateway.request.budget import aside, hold_body
from gateway.request.calls import AUDIO, Call
from gateway.routing.intake import FORBIDDEN_FIELDS
from gateway.routing.retries import Retries

FORM = "multipart/form-data"
MAX_FORM_LINES = 2_000_000
LINE_BYTES = 128  # the parser makes an object of each line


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
            body = await read_body(request, is_json=request.content_type != FORM)
            fields = await _fields(request, body)
            if forbidden := FORBIDDEN_FIELDS & fields.keys():
                raise RequestError(f"{min(forbidden)}: may not be set", param=min(forbidden))
            call = Call(request.path, {"model": fields.get("model")})
            response = web.StreamResponse()

            async def relay(attempt: Attempt) -> None:
                entry.attempt = attempt
                await _relay(request, body, response, attempt)

            async with self._retries.loaded(user, call):
                entry.ticket = Ticket(user, self._registry.resolve_call(user, call), call, None)
                await self._retries.run(entry.ticket, relay)
            return response


async def _fields(request: web.Request, body: bytes) -> Json:
    if request.content_type != FORM:
        return await parse_json(body, request)
    # aiohttp can parse a form or keep its bytes, but not both.
    header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode(errors="replace")
    if (lines := sum(map(body.count, b"\r\n"))) > MAX_FORM_LINES:
        raise RequestError(f"The form has more than {MAX_FORM_LINES} line ends.", status=413)
    hold_body(lines * LINE_BYTES)
    return await aside(_form_fields, header + body)


def _form_fields(message: bytes) -> Json:
    form = email.message_from_bytes(message)
    parts = (part for part in form.walk() if not part.get_filename())
    return {str(p.get_param("name", header="content-disposition")): p.get_payload() for p in parts}


async def _relay(
    request: web.Request, body: bytes, response: web.StreamResponse, attempt: Attempt
) -> None:
    backend = attempt.backend
    content = {"Content-Type": request.headers.get("Content-Type", "application/json")}
    try:
        async with backend.client.open("POST", request.path, body, headers=content) as reply:
            is_json = reply.content_type == "application/json"
            # Reading it raises what it says, if that is a refusal.
            said = orjson.dumps(await client.read_json(reply)) if is_json else b""
            response.headers.update(
                {"Content-Type": reply.content_type, "X-Warmslot-Backend": backend.name}
            )
            await response.prepare(request)
            await response.write(said)
            async for data in reply.content.iter_any():
                await response.write(data)
    except BackendError:  # which a write to a client that has left also becomes
        if not response.prepared:
            raise
        if request.transport:
            request.transport.abort()  # the only way left to say that the body is incomplete
