"""One local model: its state, which only the manager writes, and the requests that want it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

from engine.protocol.errors import RequestError
from engine.protocol.survey import Memory, Survey
from gateway.backends.endpoint import Endpoint
from gateway.backends.local.launcher import Grant, Launcher
from gateway.backends.profile import Profile, digest

State = Literal["stopped", "starting", "ready", "stopping", "failed"]


class ManagedModel:
    def __init__(self, launcher: Launcher, wake: asyncio.Event) -> None:
        self.launcher = launcher
        self.settings = launcher.model
        self.name = launcher.model.served_name
        self.state: State = "stopped"
        self.is_draining = False
        self.problem = ""
        self.failures = self.loads = 0
        self.retry_at = self.load_began = self.ready_at = self.load_seconds = 0.0
        self.is_prepared = False
        self.survey: Survey | None = None
        self.grant: Grant | None = None
        """For as long as it takes up room."""
        self.endpoints: list[Endpoint] = []
        self.profile = _guessed_profile(launcher)
        """As it was when last loaded."""

        self.last_used = 0.0
        self.running: set[asyncio.Future[None]] = set()
        self.waiting: dict[asyncio.Future[None], float] = {}
        """Since when, oldest first."""
        self._wake = wake

    @property
    def least(self) -> Memory:
        return self.survey.least if self.survey else Memory(ram=self.launcher.weight_bytes())

    @property
    def wanted_since(self) -> float | None:
        """By a request that waits, or by its pin."""
        is_missed = self.settings.pin and self.state in ("stopped", "failed")
        return next(iter(self.waiting.values()), self.retry_at if is_missed else None)

    @property
    def expiry(self) -> float | None:
        """When it is unloaded, unless somebody uses it."""
        is_idle = self.state == "ready" and not (self.running or self.waiting or self.settings.pin)
        seconds = is_idle and self.launcher.idle_seconds()
        return self.last_used + seconds if seconds else None

    @property
    def needs_swap(self) -> bool:
        return self.state != "ready" or self.is_draining

    @asynccontextmanager
    async def keeping(self) -> AsyncIterator[None]:
        """The model is loaded, and stays so meanwhile."""
        turn = asyncio.get_running_loop().create_future()
        try:
            if self.needs_swap:
                await self._wait(turn)
            else:
                self.running.add(turn)
                self._wake.set()
            yield
        finally:
            self.waiting.pop(turn, None)
            if turn in self.running:
                self.running.remove(turn)
                self.last_used = time.monotonic()
            self._wake.set()

    async def reload(self) -> None:
        """A request that is keeping it already must not wait for it to drain."""
        if self.state != "ready":
            async with self.keeping():
                pass

    def admit(self) -> None:
        for turn in self._take_waiting():
            self.running.add(turn)
            turn.set_result(None)

    def turn_away(self) -> None:
        pause = max(1, round(self.retry_at - time.monotonic()))
        for turn in self._take_waiting():
            message = f"The model {self.name} failed to load. {self.problem}"
            turn.set_exception(
                RequestError(
                    message, param="model", status=503, code="load_failed", retry_after=pause
                )
            )

    async def _wait(self, turn: asyncio.Future[None]) -> None:
        self.waiting[turn] = time.monotonic()
        self._wake.set()
        await turn

    def _take_waiting(self) -> list[asyncio.Future[None]]:
        turns, self.waiting = self.waiting, {}
        return [turn for turn in turns if not turn.cancelled()]


def _guessed_profile(launcher: Launcher) -> Profile:
    name, able = launcher.model.served_name, frozenset({launcher.task()})
    context = launcher.model.ctx or 0
    return Profile("unloaded", name, name, digest(name), context=context, capabilities=able)
