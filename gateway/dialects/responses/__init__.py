"""OpenAI's Responses API."""

from aiohttp import web

from engine.protocol.errors import RequestError
from engine.protocol.web import json_response
from gateway.dialects.base import Service
from gateway.dialects.blockwise import token_counter
from gateway.dialects.responses.memory import SHELVES, Memory
from gateway.dialects.responses.response import Responses

__all__ = ["SHELVES", "Responses", "routes"]


def routes(service: Service) -> list[web.RouteDef]:
    count = token_counter(service, Responses, {"object": "response.input_tokens"})
    return [
        route
        for at in ("/v1/responses", "/responses")
        for route in (
            web.post(at, service.relay(Responses)),
            web.post(f"{at}/input_tokens", count),
            # These two are not in the request log, which would show the id in their path.
            web.get(f"{at}/{{id}}", _retrieve),
            web.delete(f"{at}/{{id}}", _delete),
        )
    ]


async def _retrieve(request: web.Request) -> web.Response:
    if request.query.get("stream", "").lower() == "true":
        raise RequestError("stream: a stored response cannot be streamed again", param="stream")
    stored = await Memory(request).response(request.match_info["id"])
    return web.Response(body=stored, content_type="application/json")


async def _delete(request: web.Request) -> web.Response:
    await Memory(request).forget(response_id := request.match_info["id"])
    return json_response({"id": response_id, "object": "response", "deleted": True})
