"""Finds out what a server can do by trying it. No probe overwrites a slot that holds anything."""

from contextlib import suppress
from typing import Any

from xxhash import xxh3_64_hexdigest

from engine.errors import Json, RequestError
from gateway.backends.backend import Backend

LATE_SYSTEM_CHAT = [
    {"role": role, "content": f"probe{number}"}
    for number, role in enumerate(("system", "user", "assistant", "user", "system"))
]


async def probe(backend: Backend) -> None:
    found = backend.abilities
    if backend.profile.kind == "other" or "completion" not in backend.capabilities:
        return
    found.takes_late_system = await _takes_late_system(backend)
    if backend.profile.kind == "llama-server":
        # Each of these is refused either way. The status tells whether the route is switched on.
        found.embeds = await _status(backend, "/v1/embeddings", {}) == 400
        saving = await _status(backend, "/slots/0", {"filename": "not/valid"}, action="save")
        found.has_slot_files = saving == 400 and backend.slot_file_budget > 0
        with suppress(RequestError):
            found.adapters = str(await backend.get("/lora-adapters") or "")
    if found.has_slot_files:
        await probe_slots(backend)


async def probe_slots(backend: Backend) -> None:
    """By default, llama-server clears every idle slot whenever a request starts in another."""
    try:
        sizes = await _idle_sizes(backend)
        empty = [number for number, size in sizes.items() if not size]
        full = [number for number, size in sizes.items() if size]
        if len(sizes) < min(2, backend.profile.slots):
            return
        if not empty or backend.profile.slots == 1:
            backend.abilities.keeps_slots = True
            return
        witness = full[0] if full else await occupy(backend, empty.pop())
        await occupy(backend, empty.pop())
        after = next(slot for slot in await backend.get("/slots") if slot["id"] == witness)
        if not after["is_processing"]:
            backend.abilities.keeps_slots = await _size(backend, after) > 0
    except RequestError:  # started with --no-slots, say
        pass


async def spare_slot(backend: Backend) -> int | None:
    """An idle slot with nothing in it but, at most, a probe's token."""
    return next((slot for slot, size in (await _idle_sizes(backend)).items() if size <= 1), None)


async def occupy(backend: Backend, slot: int) -> int:
    """Replace whatever the slot holds with a single token."""
    body = {"prompt": [0], "n_predict": 0, "id_slot": slot, "cache_prompt": False}
    await backend.post("/completion", body)
    return slot


async def slot_action(backend: Backend, slot: int, action: str, file: str = "") -> Any:
    return await backend.post(f"/slots/{slot}", {"filename": file}, action=action)


def file_name(backend: Backend, suffix: str) -> str:
    """The same after a restart, so that old files are overwritten and never pile up."""
    server = xxh3_64_hexdigest(f"{backend.name}/{backend.profile.remote_model}".encode())
    return f"warmslot-{server}-{suffix}.bin"


async def _idle_sizes(backend: Backend) -> dict[int, int]:
    idle = [slot for slot in await backend.get("/slots") if not slot["is_processing"]]
    return {slot["id"]: await _size(backend, slot) for slot in idle}


async def _size(backend: Backend, slot: Json) -> int:
    if "id_task" not in slot or "n_prompt_tokens" in slot:
        return int(slot.get("n_prompt_tokens", 0))
    if not backend.abilities.has_slot_files:
        raise RequestError("This build does not say what a slot holds.")
    # Older builds only say how many tokens a slot has when they save it.
    saved = await slot_action(backend, slot["id"], "save", file_name(backend, "probe"))
    return int(saved["n_saved"])


async def _takes_late_system(backend: Backend) -> bool:
    """Templates refuse such a message, drop it, or move it to the top."""
    try:
        prompt = (await backend.post("/apply-template", {"messages": LATE_SYSTEM_CHAT}))["prompt"]
    except RequestError:
        return False
    return bool(prompt.find("probe4") > prompt.find("probe3"))


async def _status(backend: Backend, path: str, body: Json, **query: str) -> int:
    try:
        await backend.post(path, body, **query)
    except RequestError as error:
        return error.status
    return 200
