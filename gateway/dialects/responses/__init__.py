"""OpenAI's Responses API, without the parts that need a server to remember conversations."""

from aiohttp import web

from gateway.dialects.base import Service
from gateway.dialects.blockwise import token_counter
from gateway.dialects.responses.response import Responses

__all__ = ["Responses", "routes"]


def routes(service: Service) -> list[web.RouteDef]:
    count = token_counter(service, Responses, {"object": "response.input_tokens"})
    return [
        *(web.post(f"{at}/responses", service.relay(Responses)) for at in ("/v1", "")),
        *(web.post(f"{at}/responses/input_tokens", count) for at in ("/v1", "")),
    ]
