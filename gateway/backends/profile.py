"""Asks a server what it is. None of these requests wakes it, loads a model or touches a slot."""

from dataclasses import dataclass, field, replace
from pathlib import PureWindowsPath
from typing import Any, Literal

import orjson
from xxhash import xxh3_128_hexdigest

from engine.errors import Json, RequestError
from engine.models.names import model_stem
from gateway.backends.client import BackendError, Client

ASSUMED_SLOTS = 4

Kind = Literal["worker", "llama-server", "other"]


@dataclass(frozen=True)
class Profile:
    """One model on one server. A profile that differs means a restart or another model."""

    kind: Kind
    model: str
    remote_model: str
    """The name that this server wants in a request."""
    identity: str
    """Equal only where tokens and saved KV mean the same."""
    boot: str = ""
    context: int = 0
    slots: int = ASSUMED_SLOTS
    capabilities: frozenset[str] = frozenset({"completion", "embedding"})
    is_routed: bool = False
    parameters: int = 0
    """Tells two models of one name apart, and is the same for each quantization."""
    props: Json = field(default_factory=dict, compare=False)

    @property
    def engine(self) -> Json:
        """What only our own workers say of themselves."""
        return dict(self.props.get("warmslot", {}))


async def profiles(client: Client) -> list[Profile]:
    props = await _optional(client, "/props")
    try:
        if isinstance(props, dict) and "warmslot" in props:
            return [_worker(props)]
        listed = (await client.get("/v1/models"))["data"] or []
        if not isinstance(props, dict):
            return [_other(entry["id"]) for entry in listed]
        if props.get("role") == "router":
            return [await _routed(client, entry) for entry in listed]
        return [_llama_server(props, listed[0])]
    except (RequestError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise BackendError("it does not describe its models as llama-server would") from error


async def _optional(client: Client, path: str, **query: str) -> Any:
    try:
        return await client.get(path, **query)
    except RequestError:
        return None


def _worker(props: Json) -> Profile:
    ours, name = props["warmslot"], props["model_alias"]
    return Profile(
        "worker",
        name,
        name,
        ours.get("identity") or _digest(name),
        ours["boot"],
        props["default_generation_settings"]["n_ctx"],
        props["total_slots"],
        frozenset(ours["capabilities"]),
        parameters=ours["parameters"],
        props=props,
    )


async def _routed(client: Client, entry: Json) -> Profile:
    is_loaded = entry.get("status", {}).get("value") in ("loaded", "sleeping")
    props = is_loaded and await _optional(client, "/props", model=entry["id"], autoload="false")
    return replace(_llama_server(props, entry) if props else _other(entry["id"]), is_routed=True)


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
        _digest(meta, *map(props.get, ("model_path", "chat_template", "build_info"))),
        _digest(props.get("media_marker"))[:8],  # random for each process
        int(props["default_generation_settings"]["n_ctx"]),
        int(props["total_slots"]),
        frozenset(name for name, has in able.items() if has),
        parameters=int(meta.get("n_params", 0)),
        props=props,
    )


def _other(name: str) -> Profile:
    return Profile("other", name.removesuffix(":latest"), name, _digest(name))


def _digest(*values: Any) -> str:
    return xxh3_128_hexdigest(orjson.dumps(values))
