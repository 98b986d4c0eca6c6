"""`warmslot doctor`: tests a set-up, and says which llama-server flags would gain the most."""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import permutations
from pathlib import Path

from engine.protocol import machine
from engine.protocol.errors import StartupError
from engine.protocol.machine import size_in_words
from engine.protocol.survey import Memory
from gateway.app import check
from gateway.auth.keys import Keyring
from gateway.backends.fleet import Fleet
from gateway.backends.local.launcher import Grant
from gateway.backends.local.manager import launchers
from gateway.backends.local.residency import Room
from gateway.cli.flags import Commands, command, settings_of
from gateway.config.settings import Settings
from gateway.http.warming import read_prompts
from gateway.state.opening import State


def add_commands(commands: Commands) -> None:
    command(commands, "doctor", doctor, Settings.model_fields)


async def doctor(arguments: argparse.Namespace) -> None:
    """Test a set-up without serving. Takes the flags of `serve`."""
    settings = settings_of(arguments)
    if not (settings.model or settings.upstream or settings.redis):
        raise StartupError("Nothing to test: give an --upstream, a --model or --redis.")
    if settings.model or settings.upstream:
        check(settings, Keyring(settings, arguments.config))
    if settings.notice:
        print(settings.notice)
    for file in settings.warm:
        read_prompts(file)
    problems = await _survey_models(settings, arguments.config and arguments.config.parent)
    async with visiting(settings) as fleet:
        if settings.redis:
            print("Redis: answers, and runs scripts")
        drivers = [backend.driver for backend in fleet.backends]
        for driver in drivers:
            print(f"{driver.backend.name}: {driver.backend.profile.model}, {driver.summary()}")
            for line in filter(None, (driver.advice(), driver.tuning())):
                print(f"  {line}")
        for writer, reader in permutations(drivers, 2):
            is_same_model = writer.backend.profile.model == reader.backend.profile.model
            if is_same_model and (verdict := await writer.try_exchange(reader)):
                print(f"{writer.backend.name} -> {reader.backend.name}: {verdict}")
        problems += [f"{one.name} is down: {one.problem}" for one in fleet.endpoints if one.problem]
    if problems:
        raise StartupError("; ".join(problems))


async def _survey_models(settings: Settings, folder: Path | None) -> list[str]:
    """Prints each local model's plan, without loading or downloading it. Returns the problems."""
    ram, problems, surveys = machine.available_memory(), [], []
    for launcher in launchers(settings, folder):
        name = launcher.model.served_name
        try:
            if await launcher.fetch(is_offline=True):
                surveys.append(await launcher.survey(Grant(Memory(ram=ram))))
                print(f"{name}: {surveys[-1].plan}")
            else:
                print(f"{name}: not tested, since it has yet to be fetched from Hugging Face")
        except StartupError as error:
            problems.append(f"{name}: {error}")
    if len(surveys) > 1:
        memory = Memory(ram=ram, gpu=max(survey.gpu_memory for survey in surveys))
        room = Room(memory, settings.models_max or len(surveys))
        verdict = "fit together" if room.holds([s.least for s in surveys]) else "take turns"
        print(f"The models {verdict}, with {size_in_words(ram)} of RAM free")
    return problems


@asynccontextmanager
async def visiting(settings: Settings) -> AsyncIterator[Fleet]:
    """The upstreams, examined without disturbing a gateway that is using them."""
    state = State(settings, is_visiting=True)
    fleet = Fleet(settings.model_copy(update={"model": []}), state, Keyring(settings, None))
    async with state.running(), fleet.running():
        yield fleet
