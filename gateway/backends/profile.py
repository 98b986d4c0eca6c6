"""Asks a server what it is. None of these requests wakes it, loads a model or touches a slot."""

import re
from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Any, Literal

import orjson
from xxhash import xxh3_128_hexdigest

from engine.models.names import model_stem
from engine.protocol.errors import Json, RequestError
from gateway.backends.client import BackendError, Client, ForbiddenError, NotJsonError, StaleError

ASSUMED_SLOTS = 4
RANDOM_MARKER = re.compile(r"<__media_[0-9A-Za-z]{32}__>")

Kind = Literal["worker", "llama-server", "unloaded", "other"]


@dataclass(frozen=True)
class Profile:
    """One model on one server. A profile that differs means a restart or another model."""

    kind: Kind
    model: str
    remote_model: str
    """The name that this server wants in a request."""
    identity: str
    """Equal where tokens mean the same. Only on a worker does that go for saved KV too."""
    boot: str = ""
    """Differs for each process. Empty if the server gives no way to tell."""
    context: int = 0
    slots: int = ASSUMED_SLOTS
    capabilities: frozenset[str] = frozenset({"completion", "embedding"})
    is_routed: bool = False
    most_loaded: int = 0
    """How many models its router keeps loaded. Zero for any number."""
    vendor: str = ""
    parameters: int = field(default=0, compare=False)
    """Tells two models of one name apart, and is the same for each quantization."""
    props: Json = field(default_factory=dict, compare=False)

    @property
    def routing(self) -> dict[str, str]:
        """The query for a router, which would otherwise load the model for any request at all."""
        return {"model": self.remote_model, "autoload": "false"} if self.is_routed else {}


async def profiles(client: Client) -> list[Profile]:
    try:
        props = await _props(client)
        if "warmslot" in props:
            return [_worker(props)]
        listed = (await client.get("/v1/models"))["data"] or []
        if props.get("role") == "router":
            return [await _routed(client, entry, props) for entry in listed]
        if "total_slots" in props:
            return [_llama_server(props, listed[0])]
        if any(entry.get("owned_by") == "llamacpp" for entry in listed):
            await client.get("/props")  # to say why, since it lists its models even without a key
            raise BackendError("it is still starting")
        return [*map(_other, listed)]
    except (RequestError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise BackendError("it does not describe its models as llama-server would") from error


async def boot_of(client: Client, profile: Profile) -> str | None:
    """None if the model is not loaded."""
    props = await _props(client, **profile.routing)
    return _boot(props) if props else None


async def _props(client: Client, **query: str) -> Json:
    """Other servers answer a route that they lack in every way: 404, 403, 200 or a web page."""
    try:
        props = await client.get("/props", **query)
    except (RequestError, ForbiddenError, NotJsonError, StaleError):
        return {}
    return props if isinstance(props, dict) else {}


def _worker(props: Json) -> Profile:
    ours, name = props["warmslot"], props["model_alias"]
    return Profile(
        "worker",
        name,
        name,
        ours.get("identity") or digest(name),
        ours["boot"],
        props["default_generation_settings"]["n_ctx"],
        props["total_slots"],
        frozenset(ours["capabilities"]),
        parameters=ours["parameters"],
        props=props,
    )


async def _routed(client: Client, entry: Json, router: Json) -> Profile:
    unloaded = replace(_other(entry, "unloaded"), is_routed=True)
    is_loaded = entry.get("status", {}).get("value") in ("loaded", "sleeping")
    props = await _props(client, **unloaded.routing) if is_loaded else {}
    # An older router lists the `meta` only some time after the load, which is no change of model.
    profile = _llama_server(props, {"id": entry["id"]}) if props else unloaded
    size, most = int((entry.get("meta") or {}).get("n_params", 0)), router.get("max_instances", 0)
    return replace(profile, is_routed=True, most_loaded=most, parameters=size)


def _llama_server(props: Json, entry: Json) -> Profile:
    name = entry["id"]
    able = {
        "completion": True,
        "tools": props.get("chat_template_caps", {}).get("supports_tool_calls"),
        "vision": any(props.get("modalities", {}).values()),
        "thinking": "think" in props.get("chat_template", ""),
    }
    meta = {key: value for key, value in (entry.get("meta") or {}).items() if key != "n_ctx"}
    return Profile(
        "llama-server",
        # Without --alias, the name is the file's path, which differs from machine to machine.
        model_stem(PureWindowsPath(name)) if name.lower().endswith(".gguf") else name,
        name,
        digest(meta, *map(props.get, ("model_path", "chat_template", "build_info"))),
        _boot(props),
        int(props["default_generation_settings"]["n_ctx"]),
        int(props["total_slots"]),
        frozenset(name for name, has in able.items() if has),
        parameters=int(meta.get("n_params", 0)),
        props=props,
    )


def _other(entry: Json, kind: Kind = "other") -> Profile:
    name, vendor = entry["id"], str(entry.get("owned_by"))
    return Profile(kind, name.removesuffix(":latest"), name, digest(name), vendor=vendor)


def _boot(props: Json) -> str:
    """llama-server draws this marker at random as it starts, unless a variable sets it."""
    marker = str(props.get("media_marker"))
    return digest(marker)[:8] if RANDOM_MARKER.fullmatch(marker) else ""


def digest(*values: Any) -> str:
    return xxh3_128_hexdigest(orjson.dumps(values))
