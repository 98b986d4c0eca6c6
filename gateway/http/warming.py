"""Preloads a team's system prompts, on every backend, and again when they have gone cold.

That is when a backend restarts, and when a prompt's tokens change: some templates write the date.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import orjson
from aiohttp import web
from cachetools import LRUCache
from xxhash import xxh3_128_hexdigest

from engine.protocol.errors import Json, RequestError, StartupError
from engine.protocol.settings import PIN_HEADER
from engine.protocol.web import json_response, read_json
from gateway.auth.callers import USER
from gateway.auth.keys import Keyring, User
from gateway.backends import client
from gateway.backends.attempt import Attempt
from gateway.backends.backend import Backend
from gateway.backends.fleet import Fleet
from gateway.config import loading
from gateway.observe.record import Record
from gateway.request import calls
from gateway.request.calls import Call
from gateway.request.conversation import check_messages
from gateway.request.usage import Usage
from gateway.routing.intake import Intake
from gateway.routing.retries import Retries

CHECK_SECONDS = 1.0
RENDER_SECONDS = 60.0
REMEMBERED_BYTES = 16 * 2**20  # of the prompts that `POST /warm` was sent
ENTRY_OVERHEAD_BYTES = 64 * 1024  # which also bounds how many are rendered in a minute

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


class Asked(NamedTuple):
    """A prompt that `POST /warm` was sent, and a digest of its tokens on each backend."""

    user: User
    body: bytes
    digests: WeakKeyDictionary[Backend, str]


class Warming:
    def __init__(self, fleet: Fleet, intake: Intake, retries: Retries, keyring: Keyring) -> None:
        self._fleet = fleet
        self._intake = intake
        self._retries = retries
        self._keyring = keyring
        self._active_keys: set[str] = set()
        self._warmed = WeakKeyDictionary[Backend, dict[tuple[str, int], str]]()
        """The digest of each configured prompt's tokens, by scope and number."""
        self._asked = LRUCache[tuple[str, str], Asked](
            REMEMBERED_BYTES, lambda asked: len(asked.body) + ENTRY_OVERHEAD_BYTES
        )

    async def handle(self, request: web.Request) -> web.Response:
        """`POST /warm` takes a chat request, and warms it for the caller's own scope."""
        user, body = request[USER], await read_json(request)
        call, results = Call(calls.CHAT, body), []
        asked = Asked(user, orjson.dumps(body), WeakKeyDictionary())
        async with self._retries.loaded(user, call):
            for backend in self._intake.prepare(user, call)[2]:
                if backend.is_up:
                    asked.digests[backend] = await self._digest(user, body, backend)
                    usage = await self._warm(user, body, backend)
                    counts = {"tokens": usage.prompt, "cached": usage.cached}
                    results.append({"backend": backend.name} | counts)
        with suppress(ValueError):  # too large to remember
            self._asked[user.scope, _name(body)] = asked
        return json_response({"warmed": results})

    async def keep_warm(self, bodies: list[Json]) -> None:
        rendered = time.monotonic()
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            if is_due := time.monotonic() - rendered >= RENDER_SECONDS:
                rendered = time.monotonic()
                await self._refresh_asked()
            if bodies:
                await self.warm_what_is_new(bodies, renders_again=is_due)

    async def warm_what_is_new(self, bodies: list[Json], *, renders_again: bool = False) -> None:
        """The configured prompts are for everyone, so each scope gets its own copy."""
        askers = [
            user
            for user in self._keyring.users()
            if not user.is_observer or user.name in self._active_keys
        ]
        users = {user.scope: user for user in askers or self._keyring.users()}.values()
        up = (b for b in self._fleet.backends if b.is_up and b.driver.is_loaded)
        await asyncio.gather(*(self._warm_all(one, users, bodies, renders_again) for one in up))

    def note(self, record: Record) -> None:
        if record.prompt_tokens:
            self._active_keys.add(record.key)

    async def _warm_all(
        self, backend: Backend, users: Collection[User], bodies: list[Json], renders_again: bool
    ) -> None:
        done = self._warmed.setdefault(backend, {})
        can_chat = "completion" in backend.capabilities and not backend.driver.embeds
        addressed = [{"model": backend.profile.model} | body for body in bodies if can_chat]
        for user, (number, body) in itertools.product(users, enumerate(addressed)):
            is_harmless = len(users) == 1 or backend.driver.is_worth_warming(user.scope)
            digest = done.get((user.scope, number))
            if not is_harmless or (digest is not None and not (digest and renders_again)):
                continue
            try:
                if backend in self._intake.prepare(user, Call(calls.CHAT, body))[2]:
                    digest = await self._warm_if_changed(user, body, backend, digest)
            except RequestError as error:
                if error.status == 502:
                    return  # until the next check
                if error.retry_after:
                    continue
                log.warning("cannot warm %s: %s", backend.name, error)
            done[user.scope, number] = digest or ""

    async def _refresh_asked(self) -> None:
        users = {user.name: user for user in self._keyring.users()}
        for (scope, _), asked in list(self._asked.items()):
            if not (user := users.get(asked.user.name)) or user.scope != scope:
                continue  # the key is gone
            body = orjson.loads(asked.body)
            for backend, digest in list(asked.digests.items()):
                if digest and backend.is_up and backend.driver.is_loaded:
                    with suppress(RequestError):  # until the next check
                        asked.digests[backend] = await self._warm_if_changed(
                            user, body, backend, digest
                        )

    async def _warm_if_changed(
        self, user: User, body: Json, backend: Backend, before: str | None
    ) -> str:
        digest = await self._digest(user, body, backend) or before or ""
        if digest != before:
            await self._warm(user, body, backend)
        return digest

    async def _digest(self, user: User, body: Json, backend: Backend) -> str:
        """Of the prompt's tokens as of now. Empty if the backend cannot tell."""
        with suppress(client.BackendError, RequestError):
            if tokenizer := backend.driver.tokenizer:
                call, _, backends = self._intake.prepare(user, _warming_call(body))
                call = self._intake.for_template(call, backends)
                return xxh3_128_hexdigest((await tokenizer.tokens(call.body, user.scope)).tobytes())
        return ""

    async def _warm(self, user: User, body: Json, backend: Backend) -> Usage:
        ticket = await self._intake.ticket(user, _warming_call(body), only_at=backend)

        async def send(attempt: Attempt) -> Usage:
            async with backend.driver.send(attempt, {PIN_HEADER: _name(body)}) as reply:
                attempt.outcome.usage.read(
                    await client.read_json(reply), attempt.reservation.primed
                )
            return attempt.outcome.usage

        return await self._retries.run(ticket, send)


def _warming_call(body: Json) -> Call:
    messages = body["messages"]
    question = [] if messages[-1].get("role") == "user" else [{"role": "user", "content": "."}]
    limit = {"max_completion_tokens": 1, "max_tokens": 1, "stream": False, "cache_prompt": True}
    return Call(calls.CHAT, body | limit | {"messages": [*messages, *question]})


def _name(body: Json) -> str:
    """A worker pins one slot under each name, so a prompt's new tokens free its old ones."""
    return xxh3_128_hexdigest(orjson.dumps(body))
