"""The settings. Each is a flag, a `WARMSLOT_*` variable and a key of the config file."""

import difflib
import ipaddress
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

from engine.protocol.errors import Json
from engine.protocol.settings import Bytes, ModelSettings, Positive


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path} names no user's home; did you mean ~/{str(path)[1:]}?") from None


UserPath = Annotated[Path, AfterValidator(lambda path: expanded(path).absolute())]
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


class Settings(Section, ModelSettings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix="WARMSLOT_", env_ignore_empty=True)

    version: Literal[1] = 1
    model: Names = Field(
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
    workers: Positive = Field(1, description="engine processes for each model")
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
    chat_template_file: UserPath | None = Field(None, description="replaces the model's template")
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

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def normal_keys(values: Json) -> Json:
    return {key.lower().replace("-", "_"): value for key, value in values.items()}
