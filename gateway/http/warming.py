"""Preloads a team's system prompts, on every backend, and again whenever one restarts."""

import asyncio
import itertools
import logging
from collections.abc import Collection
from pathlib import Path
from weakref import WeakKeyDictionary

import orjson
from aiohttp import web

from engine.protocol.errors import Json, RequestError, StartupError
from engine.protocol.settings import PIN_HEADER
from engine.protocol.web import json_response, read_json
from gateway.auth.callers import USER
from gateway.auth.keys import Keyring, User
from gateway.backends import client
from gateway.backends.attempt import Attempt
from gateway.backends.backend import Backend
from gateway.backends.fleet import Fleet
from gateway.backends.registry import Registry
from gateway.config import loading
from gateway.observe.record import Record
from gateway.request import calls
from gateway.request.calls import Call
from gateway.request.conversation import check_messages
from gateway.request.usage import Usage
from gateway.routing.intake import Intake
from gateway.routing.retries import Retries

CHECK_SECONDS = 1.0

log = logging.getLogger(__name__)


def read_prompts(file: Path) -> list[Json]:
    """A text file is one system prompt. A JSON file is a chat request, or a list of them."""
    text = loading.read_text(file)
    if not text.strip():
        raise StartupError(f"{file} is empty.")
    if file.suffix.lower() != ".json":
        # Editors end a file with a newline, which clients may or may not send.
        forms = dict.fromkeys([text.strip(), text])
        return [{"messages": [{"role": "system", "content": form}]} for form in forms]
    try:
        parsed = orjson.loads(text)
        items = parsed if isinstance(parsed, list) else [parsed]
        bodies = [{"messages": items}] if all("role" in item for item in items) else items
        for body in bodies:
            check_messages(body)
    except (orjson.JSONDecodeError, RequestError, TypeError, AttributeError) as error:
        raise StartupError(f"{file} does not hold chat requests: {error}") from None
    return bodies


class Warming:
    def __init__(
        self, fleet: Fleet, registry: Registry, intake: Intake, retries: Retries, keyring: Keyring
    ) -> None:
        self._fleet = fleet
        self._registry = registry
        self._intake = intake
        self._retries = retries
        self._keyring = keyring
        self._active_keys: set[str] = set()
        self._warmed = WeakKeyDictionary[Backend, set[tuple[str, int]]]()

    async def handle(self, request: web.Request) -> web.Response:
        """`POST /warm` takes a chat request, and warms it for the caller's own scope."""
        user, body = request[USER], await read_json(request)
        call, results = Call(calls.CHAT, body), []
        async with self._registry.loaded(user, call):
            for backend in self._intake.prepare(user, call)[2]:
                if backend.is_up:
                    usage = await self._warm(user, body, backend)
                    counts = {"tokens": usage.prompt, "cached": usage.cached}
                    results.append({"backend": backend.name} | counts)
        return json_response({"warmed": results})

    async def keep_warm(self, bodies: list[Json]) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            await self.warm_what_is_new(bodies)

    async def warm_what_is_new(self, bodies: list[Json]) -> None:
        """The configured prompts are for everyone, so each scope gets its own copy."""
        askers = [
            user
            for user in self._keyring.users()
            if not user.is_observer or user.name in self._active_keys
        ]
        users = {user.scope: user for user in askers or self._keyring.users()}.values()
        up = (b for b in self._fleet.backends if b.is_up and b.driver.is_loaded)
        await asyncio.gather(*(self._warm_all(backend, users, bodies) for backend in up))

    def note(self, record: Record) -> None:
        if record.prompt_tokens:
            self._active_keys.add(record.key)

    async def _warm_all(
        self, backend: Backend, users: Collection[User], bodies: list[Json]
    ) -> None:
        done = self._warmed.setdefault(backend, set())
        for user, (number, body) in itertools.product(users, enumerate(bodies)):
            is_harmless = len(users) == 1 or backend.driver.is_worth_warming(user.scope)
            if (user.scope, number) in done or not is_harmless:
                continue
            try:
                if backend in self._intake.prepare(user, Call(calls.CHAT, body))[2]:
                    await self._warm(user, body, backend)
            except RequestError as error:
                if error.status == 502:
                    return  # until the next check
                if error.retry_after:
                    continue
                log.warning("cannot warm %s: %s", backend.name, error)
            done.add((user.scope, number))

    async def _warm(self, user: User, body: Json, backend: Backend) -> Usage:
        messages = body["messages"]
        question = [] if messages[-1].get("role") == "user" else [{"role": "user", "content": "."}]
        limit = {"max_completion_tokens": 1, "max_tokens": 1, "stream": False, "cache_prompt": True}
        call = Call(calls.CHAT, body | limit | {"messages": [*messages, *question]})
        ticket = await self._intake.ticket(user, call, only_at=backend)

        async def send(attempt: Attempt) -> Usage:
            async with backend.driver.send(attempt, {PIN_HEADER: "1"}) as reply:
                attempt.outcome.usage.read(
                    await client.read_json(reply), attempt.reservation.primed
                )
            return attempt.outcome.usage

        return await self._retries.run(ticket, send)
