"""`warmslot doctor`: tests a set-up, and says which llama-server flags would gain the most."""

import argparse
from contextlib import suppress
from itertools import permutations

from engine.errors import RequestError, StartupError
from engine.models.names import local_path
from gateway.backends import probes
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.backends.fleet import Fleet
from gateway.cli.flags import Commands, command, settings_of
from gateway.config import Settings
from gateway.state.index import Index
from gateway.state.redis_link import RedisLink


def add_commands(commands: Commands) -> None:
    command(commands, "doctor", doctor, Settings.model_fields)


async def doctor(arguments: argparse.Namespace) -> None:
    """Test a set-up without serving. Takes the flags of `serve`."""
    settings = settings_of(arguments)
    if not (settings.model or settings.upstream or settings.redis):
        raise StartupError("Nothing to test: give an --upstream, a --model or --redis.")
    for spec in settings.model:
        print(
            f"{spec}: {'a GGUF file' if local_path(spec) else 'fetched from Hugging Face at start'}"
        )
    if settings.redis:
        redis = RedisLink(settings.redis.get_secret_value())
        await redis.start()
        await redis.close()
        print("Redis: answers, and runs scripts")

    fleet = Fleet(settings.model_copy(update={"model": []}), Index())
    async with fleet.running():
        for backend in fleet.backends:
            print(f"{backend.name}: {backend.profile.model}")
            for line in await _examine(backend):
                print(f"  {line}")
        savers = [backend for backend in fleet.backends if backend.abilities.has_slot_files]
        for writer, reader in permutations(savers, 2):
            if writer.profile.model == reader.profile.model:
                print(f"{writer.name} -> {reader.name}: {await _sharing(writer, reader)}")
        problems = [f"{one.name} is down: {one.problem}" for one in fleet.endpoints if one.problem]
    if problems:
        raise StartupError("; ".join(problems))


async def _examine(backend: Backend) -> list[str]:
    profile, can = backend.profile, backend.abilities
    if profile.kind == "other":
        return ["It has no tokenizer to ask, so conversations are routed by their messages."]
    facts = [f"{profile.slots} slots; a conversation may have {profile.context:,} tokens"]
    if profile.kind == "worker":
        return [*facts, "It is a Warmslot worker. There is nothing to tune."]
    if can.keeps_slots is None:
        await probes.probe_slots(backend)
    kept = {True: "keep their contents", False: "are cleared", None: "could not be tested"}
    facts += [
        f"Idle slots {kept[can.keeps_slots]}",
        f"Slot files are {'on' if can.has_slot_files else 'off'}",
    ]
    flags = [
        *([] if can.keeps_slots else [f"-np {profile.slots} (with -c for all the slots together)"]),
        *([] if can.has_slot_files else ["--slot-save-path DIR (one folder for all the servers)"]),
    ]
    if not flags:
        return [*facts, "These flags are the best ones."]
    return [
        *facts,
        f"To gain the most, add {' and '.join(flags)}.",
        "Failing that, -sps 0 keeps people who share a system prompt from overwriting each other.",
    ]


async def _sharing(writer: Backend, reader: Backend) -> str:
    if writer.profile.identity != reader.profile.identity:
        return "slot files are not exchanged: the model's path, template or build differs"
    with suppress(BackendError, RequestError):
        source, target = [await probes.spare_slot(backend) for backend in (writer, reader)]
        if source is None or target is None:
            return "sharing could not be tested, since no slot is empty"
        file = probes.file_name(writer, "probe")
        await probes.slot_action(writer, await probes.occupy(writer, source), "save", file)
        await probes.slot_action(reader, target, "restore", file)
        return "slot files are shared"
    return "slot files are not shared. Give both the same --slot-save-path folder."
