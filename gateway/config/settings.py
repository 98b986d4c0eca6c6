"""The settings. Each is a flag, a `WARMSLOT_*` variable and a key of the config file."""

import difflib
import ipaddress
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict
from yarl import URL

from engine.models.names import display_name
from engine.protocol.errors import Json
from engine.protocol.settings import Bytes, ModelSettings, Positive

DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*([smhd]?)", re.IGNORECASE)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _words(value: Any) -> Any:
    """As a shell would split a command that is typed over several lines. Nothing is expanded."""
    if not isinstance(value, str):
        return value
    lines = (line for line in value.splitlines() if not line.lstrip().startswith("#"))
    return shlex.split(" ".join(line.rstrip().removesuffix("\\") for line in lines))


def _seconds(value: Any) -> float:
    if not (match := DURATION.fullmatch(str(value).strip())):
        raise ValueError(f"{value!r} is not a time such as 90s, 30m or 2h")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2].lower()]


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path} names no user's home; did you mean ~/{str(path)[1:]}?") from None


UserPath = Annotated[Path, AfterValidator(lambda path: expanded(path).absolute())]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Names = Annotated[list[str], NoDecode, BeforeValidator(_listed)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _spelling(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = normal_keys(values)
        for key in sorted(values.keys() - cls.model_fields.keys()):
            if key in Settings.model_fields:  # in TOML, a table runs on to the next one
                raise ValueError(f"'{key}' belongs above the file's first [table]")
            nearest = difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0.4)
            hint = f"; did you mean '{nearest[0]}'?" if nearest else ""
            raise ValueError(f"unknown setting '{key}'{hint}")
        return values


class Key(Section):
    name: Annotated[str, Field(min_length=1)]
    key: Annotated[SecretStr, Field(min_length=1)] | None = None
    key_sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    team: Annotated[str, Field(min_length=1)] | None = None
    admin: bool = False
    weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    max_concurrent: Positive | None = None
    tokens_per_minute: Positive | None = None

    @model_validator(mode="after")
    def _one_secret(self) -> Self:
        if (self.key is None) == (self.key_sha256 is None):
            raise ValueError("give either 'key' or 'key_sha256'")
        return self


class Upstream(Section):
    url: str
    key: SecretStr | None = None
    ca_file: UserPath | None = None
    team: str | None = None
    """Reserves the server, and so its whole cache, for this team."""
    slot_files: Bytes = 16 * 2**30

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @field_validator("url")
    @classmethod
    def _base_url(cls, typed: str) -> str:
        url = URL(typed if "://" in typed else f"http://{typed}")
        if url.scheme not in ("http", "https") or not url.host or url.user or url.password:
            raise ValueError("must be an http or https URL with no user in it; a key goes in 'key'")
        return str(url.with_path(url.path.rstrip("/").removesuffix("/v1"))).rstrip("/")


class ServedSettings(ModelSettings):
    """What may be set for all models, or in a `[[model]]` table for one."""

    workers: Positive = Field(1, description="engine processes for each model")
    chat_template_file: UserPath | None = Field(None, description="replaces the model's template")
    idle_unload: Seconds | None = Field(
        None, description="unload a model that has been idle this long, such as 30m"
    )


class LocalModel(Section, ServedSettings):
    """A model that this gateway runs: in the engine from its `source`, or by its `command`."""

    name: Annotated[str, Field(min_length=1)] | None = None
    alias: Names = []
    source: str | None = None
    command: Annotated[list[str], BeforeValidator(_words), Field(min_length=1)] | None = None
    pin: bool = False
    load_on_startup: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, value: Any) -> Any:
        return {"source": value, "load_on_startup": True} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_way_to_run(self) -> Self:
        if (self.source is None) == (self.command is None):
            raise ValueError("give either 'source' or 'command'")
        if self.command and not self.name:
            raise ValueError("a 'command' needs a 'name'")
        return self

    @property
    def served_name(self) -> str:
        return self.name or display_name(self.source or "")


class Settings(Section, ServedSettings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix="WARMSLOT_", env_ignore_empty=True)

    version: Literal[1] = 1
    model: Annotated[list[LocalModel], NoDecode, BeforeValidator(_listed)] = Field(
        [],
        description="a GGUF path or a Hugging Face owner/repo[:quant]",
        examples=["-m", "-hf", "--hf-repo"],
    )
    upstream: Annotated[list[Upstream], NoDecode, BeforeValidator(_listed)] = Field(
        [], description="the URL of a llama.cpp-style server"
    )
    upstream_key: SecretStr | None = Field(
        None, description="the key for upstreams with none of their own"
    )
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8080, ge=0, le=65535, description="the port to listen on")
    models_max: Annotated[int, Field(ge=0)] = Field(
        0, description="models loaded at once; 0 is as many as fit"
    )
    cache_ram: Bytes | None = Field(None, description="the RAM tier's budget", examples=["-cram"])
    cache_disk: Bytes | None = Field(None, description="the disk tier's budget")
    cache_dir: UserPath = Field(
        platformdirs.user_cache_path("warmslot"),
        description="holds the disk tier, converted models and the list of slot files",
    )
    redis: SecretStr | None = Field(
        None, description="the URL of the Redis that holds the prefix map"
    )
    overflow: Annotated[Literal["error", "trim"], BeforeValidator(_lower)] = Field(
        "error", description="error or trim"
    )
    warm: Annotated[list[UserPath], NoDecode, BeforeValidator(_listed)] = Field(
        [], description="a file with a system prompt to keep cached"
    )
    default_model: str | None = Field(None, description="serves requests for an unknown model")
    aliases: dict[str, str] = {}
    api_key: SecretStr | None = Field(None, description="one admin key, with no config file needed")
    keys: list[Key] = []
    allow_anonymous: bool = Field(False, description="listen beyond loopback without keys")
    allow_host: Names = Field([], description="a host name that keyless clients may use")
    allow_origin: Names = Field([], description="a web origin that may call a keyless gateway")
    max_queue: Positive = Field(1024, description="requests that may wait")
    drain_seconds: float = Field(30, ge=0, description="how long streams may go on after SIGTERM")
    drop_billing_header: bool = Field(True, description="drop Claude Code's billing block")
    rewrite_late_system: bool = Field(
        True, description="turn refused mid-list system messages into user text"
    )
    fit_history: bool = Field(True, description="change what else a template would refuse or drop")

    @field_validator("keys")
    @classmethod
    def _distinct_names(cls, keys: list[Key]) -> list[Key]:
        # A key without a team has a cache scope of its own, which is told apart by its name.
        if len({key.name for key in keys}) < len(keys):
            raise ValueError("two keys have the same name")
        return keys

    def local_models(self) -> list[LocalModel]:
        """Each with the top-level settings that its own table does not replace."""
        shared = {name: getattr(self, name) for name in ServedSettings.model_fields}
        return [
            model.model_copy(update={k: shared[k] for k in shared.keys() - model.model_fields_set})
            for model in self.model
        ]

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def normal_keys(values: Json) -> Json:
    return {key.lower().replace("-", "_"): value for key, value in values.items()}
