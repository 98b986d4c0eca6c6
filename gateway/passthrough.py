"""An upstream's other inference routes, relayed as they are. Its administrative ones are not."""

import asyncio
import email

from aiohttp import web

from engine.errors import Json, RequestError
from engine.web import read_body, read_json
from gateway.access import USER
from gateway.backends.client import BackendError
from gateway.backends.placement import Placement, Ticket
from gateway.calls import Call
from gateway.intake import FORBIDDEN_FIELDS
from gateway.models import Models
from gateway.observe.journal import Journal
from gateway.routing.dispatcher import Dispatcher

RERANK = ("/rerank", "/reranking", "/v1/rerank", "/v1/reranking")
AUDIO = ("/v1/audio/transcriptions", "/audio/transcriptions", "/v1/audio/speech", "/audio/speech")


class Passthrough:
    def __init__(self, models: Models, dispatcher: Dispatcher, journal: Journal) -> None:
        self._models = models
        self._dispatcher = dispatcher
        self._journal = journal

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self.serve) for path in (*RERANK, *AUDIO)]

    async def serve(self, request: web.Request) -> web.StreamResponse:
        user = request[USER]
        with self._journal.entry(user, request.path) as entry:
            fields = await _fields(request)
            if forbidden := FORBIDDEN_FIELDS & fields.keys():
                raise RequestError(f"{min(forbidden)}: may not be set", param=min(forbidden))
            task = "embedding" if request.path in RERANK else "completion"
            model = self._models.resolve(user, fields.get("model"), task)
            entry.ticket = ticket = Ticket(user, model, Call(request.path, {}), None)
            async with self._dispatcher.admit(ticket), self._dispatcher.place(ticket) as placement:
                entry.placement = placement
                if request.path in AUDIO and self._models.is_guarded(placement.backend):
                    # It would go to whichever slot the server likes, and reuse what is there.
                    raise RequestError(
                        "Audio needs a server that is reserved for one team.", status=403
                    )
                return await _relay(request, placement)


async def _fields(request: web.Request) -> Json:
    if request.content_type != "multipart/form-data":
        return await read_json(request)
    # aiohttp can parse a form or keep its bytes, but not both.
    header = f"Content-Type: {request.headers['Content-Type']}\r\n\r\n".encode(errors="replace")
    body = await read_body(request)
    form = await asyncio.to_thread(email.message_from_bytes, header + body)
    parts = (part for part in form.walk() if not part.get_filename())
    return {str(p.get_param("name", header="content-disposition")): p.get_payload() for p in parts}


async def _relay(request: web.Request, placement: Placement) -> web.StreamResponse:
    backend, response = placement.backend, web.StreamResponse()
    content = {"Content-Type": request.headers.get("Content-Type", "application/json")}
    try:
        async with backend.client.open(
            "POST", request.path, await request.read(), headers=content
        ) as reply:
            response.headers.update(
                {"Content-Type": reply.content_type, "X-Warmslot-Backend": backend.name}
            )
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
    except BackendError as error:  # which a write to a client that has left also becomes
        if not response.prepared:
            raise RequestError(f"The backend {backend.name} failed: {error}", status=502) from None
        if request.transport:
            request.transport.abort()  # the only way left to say that the body is incomplete
    return response
