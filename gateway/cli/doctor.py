"""`warmslot doctor`: tests a set-up, and says which llama-server flags would gain the most."""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import permutations

from engine.models.names import local_path
from engine.protocol.errors import StartupError
from gateway.auth.keys import Keyring
from gateway.backends.fleet import Fleet
from gateway.cli.flags import Commands, command, settings_of
from gateway.config.settings import Settings
from gateway.state.opening import State


def add_commands(commands: Commands) -> None:
    command(commands, "doctor", doctor, Settings.model_fields)


async def doctor(arguments: argparse.Namespace) -> None:
    """Test a set-up without serving. Takes the flags of `serve`."""
    settings = settings_of(arguments)
    if not (settings.model or settings.upstream or settings.redis):
        raise StartupError("Nothing to test: give an --upstream, a --model or --redis.")
    for spec in filter(None, (model.source for model in settings.model)):
        print(
            f"{spec}: {'a GGUF file' if local_path(spec) else 'fetched from Hugging Face at start'}"
        )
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
        problems = [f"{one.name} is down: {one.problem}" for one in fleet.endpoints if one.problem]
    if problems:
        raise StartupError("; ".join(problems))


@asynccontextmanager
async def visiting(settings: Settings) -> AsyncIterator[Fleet]:
    """The upstreams, examined without disturbing a gateway that is using them."""
    state = State(settings, is_visiting=True)
    fleet = Fleet(settings.model_copy(update={"model": []}), state, Keyring(settings, None))
    async with state.running(), fleet.running():
        yield fleet
