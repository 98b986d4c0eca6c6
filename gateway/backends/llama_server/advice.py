"""What a server's flags cost, as start-up, `keys add`, `doctor` and the dashboard say it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from engine.protocol.errors import RequestError
from gateway.backends.client import BackendError
from gateway.backends.driver import PlaceAgainError
from gateway.backends.llama_server.server import Server
from gateway.backends.llama_server.slots import Slots
from gateway.backends.llama_server.trials import Trials

CANNOT_BE_STEERED = (
    "A llama-server with default flags cannot be steered. One scope gains nothing there over going "
    "direct. With several scopes, such as a key for each person, requests get 0 tokens cached "
    "whenever people take turns, which is about 3 times the work of going direct."
)
FILES_FLAG = "--slot-save-path DIR (one folder for all the servers)"


def slots_flag(slots: int | str) -> str:
    return f"-np {slots} (with -c for all the slots together)"


def summary(server: Server) -> str:
    profile = server.backend.profile
    kept = {True: "keep their contents", False: "are cleared", None: "could not be tested"}
    return (
        f"{profile.slots} slots of {profile.context:,} tokens. Idle slots "
        f"{kept[server.process.keeps_slots]}, and slot files are "
        f"{'on' if server.may_use_files else 'off'}"
    )


def shortfall(server: Server) -> str:
    process = server.process
    if server.uses_files or server.api.embeds:
        return ""
    if server.is_steerable:
        return (
            "Slot files are set aside for an hour, since they could not be saved or were not "
            "reused. Check the folder and the `slot_files` budget, or upgrade llama-server."
        )
    if server.may_use_files and process.keeps_slots is None:
        return "Slot files go unused until two idle slots can be tested, which needs /slots."
    fixes = [
        *([] if process.keeps_slots else [slots_flag(server.backend.profile.slots)]),
        *([] if server.api.has_slot_actions else [FILES_FLAG]),
        *([] if server.backend.slot_file_budget else ["a `slot_files` budget to its [[upstream]]"]),
    ]
    loss = (
        "Without slot files, one scope gains nothing there over going direct. With several scopes, "
        "a conversation stays cached only until another needs its slot."
        if process.keeps_slots
        else CANNOT_BE_STEERED
    )
    now = " That applies now, until the server restarts." if server.is_guarded else ""
    return f"{loss}{now} To fix it, add {' and '.join(fixes)}."


def tuning(server: Server) -> str:
    if not server.uses_files:
        tip = "-sps 0 keeps people who share a system prompt from overwriting each other."
        return f"Failing that, {tip}" if shortfall(server) and not server.is_steerable else ""
    if server.tenants.may_mix and server.process.ram_search != "never":
        return (
            "Each scope gets its own slot files. With --cache-ram 0, chats with images and replies "
            "longer than their prompt would stay cached too."
        )
    return "These flags are the best ones."


async def exchange(writer: Slots, reader: Slots) -> str:
    """Whether one server can use the other's slot files."""
    ours, theirs = writer.server, reader.server
    if len({(p.identity, p.slots) for p in (ours.backend.profile, theirs.backend.profile)}) > 1:
        return "slot files are not shared: the model's path, template, build or -np differs"
    if not (ours.process.canary and theirs.process.canary):
        return "sharing could not be tested, since a server is busy or has no empty slot"
    if ours.process.canary != theirs.process.canary:
        return (
            "slot files are not shared, since the two compute different values. Their weights, "
            "RoPE, adapters, control vectors, KV types or processors differ."
        )
    try:
        async with AsyncExitStack() as stack:
            source, target = [
                await stack.enter_async_context(_spare_slot(s)) for s in (writer, reader)
            ]
            is_unused = not any(slot.has_served for slot in await ours.api.slots())
            await Trials(ours.api, source, is_unused=is_unused).occupy()
            await ours.api.act(source, "save", ours.api.probe_file)
            await theirs.api.act(target, "restore", ours.api.probe_file)
    except (PlaceAgainError, BackendError):
        return "sharing could not be tested, since a server is busy or has no empty slot"
    except RequestError:
        return "slot files are not shared. Give both the same --slot-save-path folder."
    return "slot files are shared"


@asynccontextmanager
async def _spare_slot(slots: Slots) -> AsyncIterator[int]:
    """An idle slot with nothing in it but, at most, a trial's. It is left empty."""
    api = slots.server.api
    idle = [slot for slot in await api.slots() if not slot.is_busy]
    empty = [slot.number for slot in idle if not slot.has_served or await api.tokens_in(slot) == 0]
    if not empty:
        raise PlaceAgainError
    async with slots.lease(empty[-1]) as lease:
        lease.note = None
        try:
            yield lease.slot
        finally:
            await api.act(lease.slot, "erase")
