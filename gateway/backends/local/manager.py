"""Loads and unloads the local models. Every change of a model's state begins in `_step`."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from engine.protocol import machine
from engine.protocol.errors import StartupError
from engine.protocol.survey import Memory
from gateway.backends.local.commands import CommandLauncher
from gateway.backends.local.launcher import Grant, Launcher
from gateway.backends.local.model import ManagedModel
from gateway.backends.local.residency import Applicant, Resident, Room, next_swap, share_for
from gateway.backends.local.workers import WorkerLauncher
from gateway.backends.watchlist import Watchlist
from gateway.config.settings import Settings
from gateway.tasks import Tasks

LOOK_AGAIN_SECONDS = 0.25
LOAD_SECONDS, CONTESTED_LOAD_SECONDS = 3600, 300  # a command may download its model
RETRY_SECONDS = (2.0, 300.0)  # each try may cost another model its place

log = logging.getLogger(__name__)


def launchers(settings: Settings, folder: Path | None) -> list[Launcher]:
    workers, commands = count(), count()
    return [
        CommandLauncher(model, settings, f"command-{next(commands)}", folder)
        if model.command
        else WorkerLauncher(model, settings, workers)
        for model in settings.local_models()
    ]


class Manager:
    def __init__(self, settings: Settings, folder: Path | None, watchlist: Watchlist) -> None:
        self._wake = asyncio.Event()
        self.models = [
            ManagedModel(launcher, self._wake) for launcher in launchers(settings, folder)
        ]
        self._most_models = settings.models_max or len(self.models)
        self._watchlist = watchlist
        self._ram = machine.available_memory()
        self._changes = Tasks()
        self._unloads: set[asyncio.Task[None]] = set()
        self._loads: dict[ManagedModel, asyncio.Task[None]] = {}
        self._restarting = {model: Tasks() for model in self.models}

    async def start(self) -> None:
        """Loads those that are wanted from the start, as far as they fit."""
        wanted = [m for m in self.models if m.settings.pin or m.settings.load_on_startup]
        wanted.sort(key=lambda model: not model.settings.pin)
        turns = asyncio.Semaphore(machine.usable_cores())

        async def look_at(model: ManagedModel) -> None:
            async with turns:
                await self._prepare(model, is_offline=True)

        # The first to load must know what to leave for the others.
        await asyncio.gather(*map(look_at, self.models if len(self.models) > 1 else ()))
        for model in wanted:
            if model.state != "failed" and not model.is_prepared:
                await self._prepare(model)
            self._insist_on(model)
        fitting: list[ManagedModel] = []
        for model in (model for model in wanted if model.is_prepared):
            if model.settings.pin or self._room.holds([m.least for m in (*fitting, model)]):
                fitting.append(model)
        # One at a time, so that each fits its pool to the GPU memory that is really left.
        for model in fitting:
            self._grant(model)
            await self._load(model)
            self._insist_on(model)
        self._changes.spawn(self._run())

    async def stop(self) -> None:
        await self._changes.cancel()
        loaded = (model for model in self.models if model.grant and model.state != "stopping")
        await asyncio.gather(*self._unloads, *map(self._unload, loaded))

    def _insist_on(self, model: ManagedModel) -> None:
        """A mistake in `--model` stops the start. A named model's harms no other model."""
        if model.state == "failed" and (len(self.models) == 1 or not model.settings.name):
            raise StartupError(model.problem)

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            self._step(time.monotonic())
            self._divide_cores()
            has_deadline = any(m.wanted_since is not None or m.expiry for m in self.models)
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_AGAIN_SECONDS if has_deadline else None):
                    await self._wake.wait()

    def _step(self, now: float) -> None:
        for model in self.models:
            is_wanted = model.wanted_since is not None
            if model.state == "failed" and now < model.retry_at:
                model.turn_away()
            elif is_wanted and model.state in ("stopped", "failed") and not model.is_prepared:
                model.state = "starting"
                self._begin(self._prepare(model))
            elif model.expiry and model.expiry <= now:
                self._begin_unloading(model)
        applicants = [
            Applicant(model.name, model.least, since)
            for model in self.models
            if model.state == "stopped" and (since := model.wanted_since) is not None
        ]
        swap = next_swap(applicants, self._residents() if applicants else (), self._room, now)
        for model in self.models:
            model.is_draining = model.name in swap.drain
            if model.name in swap.unload:
                self._begin_unloading(model)
            elif model.name == swap.load:
                self._grant(model)
                self._loads[model] = self._begin(self._load(model))
                self._wake.set()  # for the next one that waits
            elif not model.needs_swap:
                model.admit()

    def _divide_cores(self) -> None:
        busy = [m for m in self.models if m.running and m.survey and m.survey.shares_cores]
        for model in busy:
            for supervisor in model.launcher.supervisors:
                supervisor.divide_cores(len(busy))

    @property
    def _room(self) -> Room:
        gpu = max((model.survey.gpu_memory for model in self.models if model.survey), default=0)
        return Room(Memory(ram=self._ram, gpu=gpu), self._most_models)

    def _residents(self) -> list[Resident]:
        return [
            Resident(
                model.name,
                model.grant.memory,
                is_pinned=model.settings.pin,
                is_stopping=model.state == "stopping",
                is_busy=_is_busy(model),
                is_draining=model.is_draining,
                last_used=model.last_used,
                ready_at=None if model.state == "starting" else model.ready_at,
                load_seconds=model.load_seconds,
            )
            for model in self.models
            if model.grant
        ]

    def _grant(self, model: ManagedModel) -> None:
        residents = [resident.memory for resident in self._residents()]
        absent = (other.least for other in self.models if other is not model and not other.grant)
        memory, models = share_for(model.least, residents, absent, self._room)
        weights = model.survey.weights.ram if model.survey else None
        model.grant, model.state = Grant(memory, models, weights), "starting"
        model.load_began = time.monotonic()

    def _begin(self, change: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        (task := self._changes.spawn(change)).add_done_callback(lambda _: self._wake.set())
        return task

    def _begin_unloading(self, model: ManagedModel) -> None:
        """Not even a shutdown cuts this short, since it saves the cache."""
        change = self._give_up(model) if model.state == "starting" else self._unload(model)
        model.state = "stopping"
        self._unloads.add(unload := asyncio.create_task(change))
        unload.add_done_callback(self._unloads.remove)
        unload.add_done_callback(lambda _: self._wake.set())

    async def _give_up(self, model: ManagedModel) -> None:
        is_overdue = bool(model.waiting)
        self._loads[model].cancel()
        await asyncio.wait([self._loads[model]])
        await self._unload(model)
        if is_overdue:
            self._fail(model, "It was not ready in time, and another model needed its room.")

    async def _prepare(self, model: ManagedModel, *, is_offline: bool = False) -> None:
        """Takes no room, so a long download or a damaged file costs the loaded models nothing."""
        try:
            if not await model.launcher.fetch(is_offline=is_offline):
                return
            if len(self.models) > 1:
                model.survey = await model.launcher.survey(Grant(self._room.memory))
                model.profile = replace(model.profile, capabilities=frozenset({model.survey.task}))
        except Exception as error:  # whatever it is, those who wait must hear of it
            self._fail(model, str(error))
        else:
            model.state, model.is_prepared = "stopped", True

    async def _load(self, model: ManagedModel) -> None:
        assert model.grant
        launcher = model.launcher
        try:
            launcher.configure(model.grant)
            starts = (supervisor.start() for supervisor in launcher.supervisors)
            async with asyncio.timeout(LOAD_SECONDS):
                errors = await asyncio.gather(*starts, return_exceptions=True)
            for error in filter(None, errors):
                raise error
            await self._watch(model)
        except Exception as error:
            await self._unload(model)
            self._fail(model, str(error) or "It was not ready in time.")
            return
        model.state, model.failures, model.loads = "ready", 0, model.loads + 1
        model.ready_at = model.last_used = time.monotonic()
        model.load_seconds = model.ready_at - model.load_began
        model.admit()  # at once, or it could lose its place again without having served

    async def _watch(self, model: ManagedModel) -> None:
        for supervisor in model.launcher.supervisors:
            traits = model.launcher.traits() | {"is_supervised": True}
            endpoint = self._watchlist.add(supervisor.name, supervisor.connect(), **traits)
            endpoint.served_as, endpoint.on_frozen = model.name, supervisor.kill
            model.endpoints.append(endpoint)
            self._restarting[model].spawn(supervisor.keep_running(endpoint.nudge))
        for endpoint in model.endpoints:
            await endpoint.checked.wait()
        if not (backends := [b for endpoint in model.endpoints for b in endpoint.backends]):
            raise StartupError(f"It started, but {model.endpoints[0].problem}.")
        able = backends[0].capabilities
        model.profile = replace(backends[0].profile, kind="unloaded", capabilities=able)

    async def _unload(self, model: ManagedModel) -> None:
        endpoints, model.endpoints = model.endpoints, []
        try:
            await self._restarting[model].cancel()
            await asyncio.gather(*map(self._watchlist.remove, endpoints))
        finally:
            await asyncio.gather(*(one.stop() for one in model.launcher.supervisors))
            model.state, model.grant = "stopped", None

    def _fail(self, model: ManagedModel, problem: str) -> None:
        shortest, longest = RETRY_SECONDS
        model.state, model.problem, model.is_prepared = "failed", problem, False
        model.retry_at = time.monotonic() + min(longest, shortest * 2 ** min(model.failures, 10))
        model.failures += 1
        if model.waiting:
            log.warning("%s failed to load: %s", model.name, model.problem)
        model.turn_away()


def _is_busy(model: ManagedModel) -> bool:
    """A load gives way to another model if nobody waits for it, or if it drags on."""
    if model.state != "starting":
        return bool(model.running)
    return bool(model.waiting) and time.monotonic() - model.load_began < CONTESTED_LOAD_SECONDS
