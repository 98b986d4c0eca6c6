"""The connection to Redis. When it is slow or gone, questions get no answer and nothing waits."""

import asyncio
import hashlib
import itertools
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

import orjson
from redis.exceptions import NoScriptError, RedisError

from engine.protocol.errors import StartupError
from gateway.state import presence, redis_urls
from gateway.state.redis_primary import FAILURES, KEY_PREFIX, Primary, reason_for
from gateway.tasks import Tasks, timeout_while_awake

ANSWER_SECONDS = 0.25
WRITE_SECONDS = 3.0
CONNECT_SECONDS = 1.5
HEARTBEAT_SECONDS = 1.0
RENEW_SECONDS = 3600
OPERATIONS_PER_WRITE = 64

Operation = tuple[Any, ...]
Check = tuple[Operation, Callable[[Any], None]]
"""A question, and who takes its answer."""
log = logging.getLogger(__name__)


class ForgottenError(RedisError):
    """Redis has lost the ledger, or has not heard from this replica for too long."""


class FailoverError(RedisError):
    """The sentinels have chosen another primary."""


class Script:
    def __init__(self, file: str) -> None:
        self.text = files("gateway.state").joinpath(file).read_text()
        self.sha = hashlib.sha1(self.text.encode(), usedforsecurity=False).hexdigest()


SCRIPT = Script("redis.lua")


class RedisLink:
    """Questions of the same moment share a round trip. Writes follow behind, in order."""

    def __init__(self, url: str) -> None:
        self.is_up = False
        self.told = 0
        self.written = 0
        """How many of the `told` operations Redis has."""
        self.loads = "{}"
        self.roster = presence.Roster()
        self.on_refill: list[Callable[[], None]] = []
        self.on_renewal: Callable[[], None] = lambda: None
        self.checks: list[Callable[[], Check | None]] = []
        """These ride with each announcement."""
        self._url = redis_urls.parse(url)
        self._primary = Primary(self._url)
        self._joined_at = self._primary.address
        self._epoch = ""
        self._serials = itertools.count(1)
        self._confirmed_serial = 0
        self._replica = secrets.token_hex(8)
        self._questions: list[tuple[Operation, asyncio.Future[Any]]] = []
        self._unwritten: list[Operation] = []
        self._refilled_at = 0
        self._came_back_at = 0.0
        self._has_work = asyncio.Event()
        self._has_written = asyncio.Event()
        self._tasks = Tasks()

    async def start(self) -> None:
        try:
            await self._primary.find()
            await self._join(WRITE_SECONDS)
            self.is_up = True
            await self._write()
        except FAILURES as error:
            self.is_up = False
            await self._primary.close()
            reason = self._url.without_secrets(reason_for(error))
            raise StartupError(f"Cannot use Redis at {self._url.label}: {reason}") from None
        self._tasks.spawn(self._write_forever())
        self._tasks.spawn(self._renew_forever())
        self._tasks.spawn(self._watch_forever())

    async def close(self) -> None:
        await self.settle()
        await self._tasks.cancel()
        # One that has not caught up stays on the roster, since nobody knows what it has done.
        if self.is_up and self.written >= self._refilled_at:
            with suppress(*FAILURES):
                await self._run([("leave",)], WRITE_SECONDS)
        await self._primary.close()

    async def ask(self, *operation: Any) -> Any:
        """The operation's result, or None if Redis cannot say in time."""
        if not self.is_up:
            return None
        if not self._questions:
            self._tasks.spawn(self._ask_together())
        answer = asyncio.get_running_loop().create_future()
        self._questions.append((operation, answer))
        return await answer

    def tell(self, *operation: Any) -> None:
        self.told += 1
        if self.is_up:  # otherwise the refill will say it
            self._unwritten.append(operation)
            self._has_work.set()

    def report(self, loads: str) -> None:
        self.loads = loads
        self._has_work.set()

    async def settle(self) -> None:
        told = self.told
        with suppress(TimeoutError):
            async with timeout_while_awake(ANSWER_SECONDS):
                while self.is_up and self.written < told:
                    self._has_written.clear()
                    await self._has_written.wait()

    async def evaluate(self, script: Script, *arguments: Any) -> Any:
        """A round trip of its own. The caller limits its time, and handles the `FAILURES`."""
        arguments = (1, KEY_PREFIX, *arguments)
        try:
            return await self._primary.client.execute_command("EVALSHA", script.sha, *arguments)
        except NoScriptError:
            return await self._primary.client.execute_command("EVAL", script.text, *arguments)

    async def _ask_together(self) -> None:
        questions, self._questions = self._questions, []
        try:
            results = await self._run([operation for operation, _ in questions], ANSWER_SECONDS)
        except FAILURES as error:
            self._go_down(error)
            results = [None] * len(questions)
        for (_, answer), result in zip(questions, results, strict=True):
            if not answer.done():
                answer.set_result(result)

    async def _renew_forever(self) -> None:
        """What is still true must not expire over a quiet weekend."""
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            self.on_renewal()
            self.tell("sweep")

    async def _watch_forever(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self.is_up and await self._primary.has_moved():
                self._go_down(FailoverError())

    async def _write_forever(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._has_work.wait()
            try:
                await (self._write() if self.is_up else self._come_back())
            except FAILURES as error:
                self._go_down(error)
                if not isinstance(error, ForgottenError):
                    await asyncio.sleep(HEARTBEAT_SECONDS)
            self._has_written.set()

    async def _write(self) -> None:
        batch = self._unwritten[:OPERATIONS_PER_WRITE]
        del self._unwritten[: len(batch)]
        if not self._unwritten:
            self._has_work.clear()
        reached, serial = self.told - len(self._unwritten), next(self._serials)
        # The others take an announcement to mean that they have heard all that we did meanwhile.
        checks = self._announcement() if reached >= self._refilled_at else []
        writing = ("batch", serial, self.loads, presence.LAPSE_SECONDS, batch)
        _, *answers = await self._run([writing, *(asked for asked, _ in checks)], WRITE_SECONDS)
        self.written, self._confirmed_serial = reached, serial
        if self.is_up:
            for (_, take), answer in zip(checks, answers, strict=True):
                take(answer)

    def _announcement(self) -> list[Check]:
        asked_at = time.monotonic()

        def hear(silences: dict[str, float] | bool) -> None:
            if isinstance(silences, bool):
                self.roster.lose()
            else:
                self.roster.hear(dict(silences), asked_at)

        riders = (check for make in self.checks if (check := make()))
        return [(("announce", presence.SILENT_SECONDS), hear), *riders]

    async def _come_back(self) -> None:
        # A Redis that evicts whatever it gets must not keep us refilling it.
        await asyncio.sleep(self._came_back_at + HEARTBEAT_SECONDS - time.monotonic())
        await self._primary.find()
        await self._evaluate([], CONNECT_SECONDS)  # connecting takes several round trips
        # A Redis that is merely slow stays out until it can answer questions in time again.
        await self._join(ANSWER_SECONDS / 2)
        log.info("Redis at %s is back, and the map is being refilled", self._url.label)
        self.is_up = True
        self.roster.lose_anew()
        for refill in self.on_refill:
            refill()
        self._refilled_at, self._came_back_at = self.told, time.monotonic()
        self._has_work.set()

    async def _join(self, seconds: float) -> None:
        serial, address = next(self._serials), self._primary.address
        past = (address != self._joined_at, self.roster.silences())
        joining = ("join", serial, self.loads, presence.LAPSE_SECONDS, *past)
        [self._epoch] = await self._run([joining], seconds)
        self._confirmed_serial, self._joined_at = serial, address

    def _go_down(self, error: Exception) -> None:
        if self.is_up:
            reason = type(error).__name__
            log.warning(
                "Redis at %s failed (%s); routing from local knowledge", self._url.label, reason
            )
            self.roster.lose_anew()
        self.is_up = False
        self._unwritten.clear()
        if isinstance(error, ForgottenError):
            self._has_work.set()

    async def _run(self, operations: list[Operation], seconds: float) -> list[Any]:
        if (results := await self._evaluate(operations, seconds)) is None:
            raise ForgottenError("it has evicted the ledger")
        return list(results)

    async def _evaluate(self, operations: list[Operation], seconds: float) -> Any:
        member = (self._replica, self._epoch, self._confirmed_serial)
        async with timeout_while_awake(seconds):
            return orjson.loads(await self.evaluate(SCRIPT, *member, orjson.dumps(operations)))
