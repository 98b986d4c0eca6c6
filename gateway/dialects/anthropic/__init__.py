"""Anthropic's Messages API."""

from aiohttp import web

from gateway.dialects.anthropic.messages import Messages
from gateway.dialects.base import Service
from gateway.dialects.blockwise import token_counter

__all__ = ["Messages", "routes"]


def routes(service: Service) -> list[web.RouteDef]:
    return [
        web.post("/v1/messages", service.relay(Messages)),
        web.post("/v1/messages/count_tokens", token_counter(service, Messages, {})),
    ]
