"""The APIs that clients speak. Each module translates one to and from the gateway's own shape."""

from aiohttp import web

from gateway.dialects import anthropic, native, ollama, openai, responses
from gateway.dialects.base import Dialect, Service


def routes(service: Service) -> list[web.RouteDef]:
    modules = (openai, responses, anthropic, ollama, native)
    return [route for module in modules for route in module.routes(service)]


def dialect_of(request: web.Request) -> type[Dialect]:
    """Whose error shape the caller expects, even if the request was refused unread."""
    if request.path.startswith("/api/"):
        return ollama.Chat
    if request.path.startswith("/v1/messages") or "anthropic-version" in request.headers:
        return anthropic.Messages
    return openai.Chat
