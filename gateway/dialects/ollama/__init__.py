"""Ollama's API. The operator chooses the models, so nothing here pulls, loads or deletes one."""

from aiohttp import web
from aiohttp.typedefs import Handler

from engine.protocol.web import MENDS_TEXT, PARSED, json_response, read_json
from gateway.dialects.base import Service
from gateway.dialects.ollama import models
from gateway.dialects.ollama.base import OllamaDialect
from gateway.dialects.ollama.embed import Embed, Embeddings
from gateway.dialects.ollama.generate import Chat, Generate
from gateway.request.budget import aside

__all__ = ["Chat", "routes"]

LONGEST_LOAD_REQUEST = 16 * 1024
DIALECTS: dict[str, type[OllamaDialect]] = {
    "chat": Chat,
    "generate": Generate,
    "embed": Embed,
    "embeddings": Embeddings,
}


def routes(service: Service) -> list[web.RouteDef]:
    posts = [web.post(f"/api/{name}", _handler(service, kind)) for name, kind in DIALECTS.items()]
    return [*posts, *models.routes(service)]


def _handler(service: Service, dialect: type[OllamaDialect]) -> Handler:
    relay = service.relay(dialect)

    async def handle(request: web.Request) -> web.StreamResponse:
        """A request with no input asks to load a model."""
        request[MENDS_TEXT] = True  # as Go's reader does for Ollama
        if (request.content_length or 0) <= LONGEST_LOAD_REQUEST:
            body = await read_json(request)
            if not any(map(body.get, dialect.inputs)):
                asked = await aside(dialect, body)
                service.model(request, asked.model)
                return json_response(asked.loaded())
            request[PARSED] = body
        return await relay(request)

    return handle
