"""What the dialects' routes are given of the gateway."""

from dataclasses import dataclass
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from gateway.auth.callers import USER
from gateway.backends.backend import Backend
from gateway.backends.registry import Registry
from gateway.dialects.base import Dialect, ModelCard
from gateway.http.inspection import Inspection
from gateway.http.relay import Relay
from gateway.request.calls import Call


@dataclass
class GatewayService:
    _relay: Relay
    _registry: Registry
    _inspection: Inspection

    def relay(self, dialect: type[Dialect]) -> Handler:
        return partial(self._relay.serve, dialect)

    def models(self, request: web.Request) -> list[ModelCard]:
        return [self._card(*model) for model in self._registry.listed(request[USER]).items()]

    def model(self, request: web.Request, name: str | None) -> ModelCard:
        model = self._registry.resolve(request[USER], name)
        return self._card(model, self._registry.of(request[USER])[model])

    async def count_tokens(self, request: web.Request, call: Call) -> int:
        return await self._inspection.count_tokens(request[USER], call)

    def _card(self, name: str, backends: list[Backend]) -> ModelCard:
        first = backends[0]
        return ModelCard(
            name,
            min(backend.profile.context for backend in backends),
            frozenset().union(*(backend.capabilities for backend in backends)),
            first.profile.props.get("chat_template", ""),
            first.profile.identity,
            first.created,
            *self._registry.status(backends),
        )
