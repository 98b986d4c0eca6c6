"""The routes by which Ollama's clients find out what they can talk to."""

from datetime import UTC, datetime, timedelta

from aiohttp import web
from pydantic import AliasChoices, Field

from engine.protocol.errors import Json
from engine.protocol.options import Fields
from engine.protocol.web import MENDS_TEXT, json_response, read_json
from gateway.dialects.base import ModelCard, Service

# Clients read this as Ollama's version, and turn features off or refuse to start below theirs.
API_VERSION = "0.15.0"
# Clients find the context length under the name of the architecture, whatever that is.
ARCHITECTURE = "warmslot"
DETAILS = {
    "parent_model": "",
    "format": "gguf",
    "family": ARCHITECTURE,
    "families": [ARCHITECTURE],
    "parameter_size": "",
    "quantization_level": "",
}
NEVER = timedelta(days=36500)


class ShowRequest(Fields):
    model: str | None = Field(None, validation_alias=AliasChoices("model", "name"))


def routes(service: Service) -> list[web.RouteDef]:
    async def version(_: web.Request) -> web.Response:
        return json_response({"version": API_VERSION})

    async def tags(request: web.Request) -> web.Response:
        return json_response({"models": [*map(_listed, service.models(request))]})

    async def running(request: web.Request) -> web.Response:
        loaded = (model for model in service.models(request) if model.state == "ready")
        return json_response({"models": [*map(_running, loaded)]})

    async def show(request: web.Request) -> web.Response:
        request[MENDS_TEXT] = True
        name = ShowRequest.read(await read_json(request)).model
        return json_response(_shown(service.model(request, name)))

    return [
        web.get("/api/version", version),
        web.get("/api/tags", tags),
        web.get("/api/ps", running),
        web.post("/api/show", show),
    ]


def _described(model: ModelCard) -> Json:
    return {
        "modified_at": datetime.fromtimestamp(model.created, UTC),
        "details": DETAILS,
        "capabilities": sorted(model.capabilities),
    }


def _listed(model: ModelCard) -> Json:
    name = model.name if ":" in model.name else f"{model.name}:latest"
    return {"name": name, "model": name, "digest": model.identity, "size": 0} | _described(model)


def _running(model: ModelCard) -> Json:
    expiry = datetime.now(UTC) + NEVER
    return _listed(model) | {"expires_at": expiry, "size_vram": 0, "context_length": model.context}


def _shown(model: ModelCard) -> Json:
    facts: Json = {"general.architecture": ARCHITECTURE, "general.basename": model.name}
    if model.context:
        facts[f"{ARCHITECTURE}.context_length"] = model.context
    return _described(model) | {
        "model_info": facts,
        "template": model.template,
        "parameters": f"num_ctx {model.context}" if model.context else "",
        "modelfile": "",
        "license": "",
    }
