"""The routes that need no slot: a model's tokenizer, template and properties."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from aiohttp import web

from engine.protocol.errors import ContextOverflowError, RequestError
from engine.protocol.web import json_response, read_json
from gateway.auth.callers import USER, require_admin
from gateway.auth.keys import User
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.backends.registry import Registry
from gateway.request import calls
from gateway.request.budget import aside
from gateway.request.calls import Call
from gateway.routing.dispatcher import Dispatcher
from gateway.routing.intake import Intake

T = TypeVar("T")


class Inspection:
    def __init__(self, intake: Intake, registry: Registry, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._intake = intake
        self._registry = registry

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/tokenize", self.forward),
            web.post("/detokenize", self.forward),
            web.post("/apply-template", self.apply_template),
            web.post("/v1/chat/completions/input_tokens", self.input_tokens),
            web.post("/chat/completions/input_tokens", self.input_tokens),
            web.get("/props", self.props),
            web.get("/lora-adapters", self.adapters),
            web.get("/slots", self.slots),
        ]

    async def forward(self, request: web.Request) -> web.Response:
        body = await read_json(request)
        async with self._dispatcher.loaded(request[USER], Call(request.path, body)):
            backends = self._backends(request[USER], body.get("model"))
            answer = await ask_any(backends, lambda one: one.driver.ask(request.path, body))
        return json_response(answer)

    async def apply_template(self, request: web.Request) -> web.Response:
        asked = Call(calls.CHAT, await read_json(request))
        async with self._as_sent(request[USER], asked) as (call, backends):
            answer = await ask_any(backends, lambda one: one.driver.ask(request.path, call.body))
        return json_response(answer)

    async def input_tokens(self, request: web.Request) -> web.Response:
        count = await self.count_tokens(request[USER], Call(calls.CHAT, await read_json(request)))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def count_tokens(self, user: User, asked: Call) -> int:
        async def count(backend: Backend) -> int:
            if backend.driver.tokenizer is None:
                raise RequestError("This model's server cannot count tokens.", status=501)
            try:
                return len(await backend.driver.tokenizer.tokens(call.body, user.scope))
            except ContextOverflowError as error:
                return error.prompt_tokens

        async with self._as_sent(user, asked) as (call, backends):
            return await ask_any(backends, count)

    async def props(self, request: web.Request) -> web.Response:
        backends = self._backends(request[USER], request.query.get("model"))
        props = backends[0].profile.props
        public = {
            key: value for key, value in props.items() if key not in ("warmslot", "media_marker")
        }
        return json_response(public | {"total_slots": sum(b.profile.slots for b in backends)})

    async def adapters(self, request: web.Request) -> web.Response:
        user, model = request[USER], request.query.get("model")
        async with self._dispatcher.loaded(user, Call(request.path, {"model": model})):
            backends = self._backends(user, model)
            return json_response(await ask_any(backends, lambda one: one.get(request.path)))

    async def slots(self, request: web.Request) -> web.Response:
        require_admin(request)
        backends = self._backends(request[USER], request.query.get("model"))
        listed = await asyncio.gather(*(one.slots() for one in backends if one.driver.is_loaded))
        return json_response([slot for slots in listed for slot in slots])

    def _backends(self, user: User, model: Any) -> list[Backend]:
        return self._registry.of(user)[self._registry.resolve(user, model)]

    @asynccontextmanager
    async def _as_sent(self, user: User, call: Call) -> AsyncIterator[tuple[Call, list[Backend]]]:
        async with self._dispatcher.loaded(user, call):
            call, _, backends = await self._intake.readable(user, call)
            yield await aside(self._intake.for_template, call, backends), backends


async def ask_any(backends: list[Backend], ask: Callable[[Backend], Awaitable[T]]) -> T:
    for backend in backends:
        if backend.is_up and backend.driver.is_loaded:
            with suppress(BackendError):
                return await ask(backend)
    raise RequestError("No backend of this model is up.", status=503, retry_after=1)
