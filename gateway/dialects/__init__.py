"""The APIs that clients speak. Each module translates one to and from the gateway's own shape."""

from aiohttp import web

from gateway.dialects import native, openai
from gateway.dialects.base import Dialect, Service


def routes(service: Service) -> list[web.RouteDef]:
    return [route for module in (openai, native) for route in module.routes(service)]


def dialect_of(request: web.Request) -> type[Dialect]:
    """Whose error shape the caller expects, even if the request was refused unread."""
    return openai.Chat
