"""The connection to Redis. When it is slow or gone, questions get no answer and nothing waits."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

import orjson
from redis.exceptions import NoScriptError, RedisClusterException, RedisError

from engine.protocol.errors import StartupError
from gateway.state.presence import Roster
from gateway.state.redis_urls import connect, without_secrets
from gateway.tasks import Tasks, timeout_while_awake

KEY_PREFIX = "{warmslot}"
ANSWER_SECONDS = 0.25
WRITE_SECONDS = 3.0
HEARTBEAT_SECONDS = 1.0
RENEW_SECONDS = 3600
OPERATIONS_PER_WRITE = 64
FAILURES = (RedisError, RedisClusterException, OSError, TimeoutError)

Operation = tuple[Any, ...]
log = logging.getLogger(__name__)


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
        self.roster = Roster()
        self.on_refill: list[Callable[[], None]] = []
        self.on_renewal: Callable[[], None] = lambda: None
        self._address = without_secrets(url)
        self._redis = connect(url)
        self._replica = secrets.token_hex(8)
        self._questions: list[tuple[Operation, asyncio.Future[Any]]] = []
        self._unwritten: list[Operation] = []
        self._refilled_at = 0
        self._has_work = asyncio.Event()
        self._has_written = asyncio.Event()
        self._tasks = Tasks()

    async def start(self) -> None:
        try:
            asked_at = time.monotonic()
            _, silences = await self._run([("report", self.loads), ("announce",)], WRITE_SECONDS)
        except FAILURES as error:
            await self._redis.aclose()
            reason = str(error) or "it does not answer"
            raise StartupError(f"Cannot use Redis at {self._address}: {reason}") from None
        self.is_up = True
        self.roster.hear(dict(silences), asked_at)
        self._tasks.spawn(self._write_forever())
        self._tasks.spawn(self._renew_forever())

    async def close(self) -> None:
        await self.settle()
        await self._tasks.cancel()
        # One that has not caught up stays on the roster, since nobody knows what it has done.
        if self.is_up and self.written >= self._refilled_at:
            with suppress(*FAILURES):
                await self._run([("leave",)], WRITE_SECONDS)
        with suppress(*FAILURES):
            await self._redis.aclose()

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
            return await self._redis.execute_command("EVALSHA", script.sha, *arguments)
        except NoScriptError:
            return await self._redis.execute_command("EVAL", script.text, *arguments)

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

    async def _write_forever(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._has_work.wait()
            try:
                await self._write()
            except FAILURES as error:
                self._go_down(error)
                await asyncio.sleep(HEARTBEAT_SECONDS)
            self._has_written.set()

    async def _write(self) -> None:
        batch = self._unwritten[:OPERATIONS_PER_WRITE]
        del self._unwritten[: len(batch)]
        if not self._unwritten:
            self._has_work.clear()
        reached, was_up = self.told - len(self._unwritten), self.is_up
        # A Redis that is merely slow stays out until it can answer questions in time again.
        seconds = WRITE_SECONDS if was_up else ANSWER_SECONDS / 2
        # The others take an announcement to mean that they have heard all that we did meanwhile.
        announces, asked_at = was_up and reached >= self._refilled_at, time.monotonic()
        operations = [("is_known",), ("report", self.loads), *batch]
        is_known, *results = await self._run(operations + [("announce",)] * announces, seconds)
        if was_up and is_known:
            self.written = reached
            if announces and self.is_up:
                self.roster.hear(dict(results[-1]), asked_at)
            return
        log.info("Redis at %s is back, and the map is being refilled", self._address)
        self.is_up = True
        self.roster.lose()
        self.tell("recall", self.roster.silences())
        for refill in self.on_refill:
            refill()
        self._refilled_at = self.told

    def _go_down(self, error: Exception) -> None:
        if self.is_up:
            reason = type(error).__name__
            log.warning(
                "Redis at %s failed (%s); routing from local knowledge", self._address, reason
            )
            self.roster.lose()
        self.is_up = False
        self._unwritten.clear()

    async def _run(self, operations: list[Operation], seconds: float) -> list[Any]:
        async with timeout_while_awake(seconds):
            reply = await self.evaluate(SCRIPT, self._replica, orjson.dumps(operations))
        return list(orjson.loads(reply))
