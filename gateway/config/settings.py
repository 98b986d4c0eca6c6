"""The settings. Each is a flag, a `WARMSLOT_*` variable and a key of the config file."""

import difflib
import ipaddress
import re
import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from yarl import URL

from engine.models.names import display_name, model_stem
from engine.protocol.errors import Json, StartupError
from engine.protocol.settings import ModelSettings
from engine.protocol.values import (
    LOWERED,
    Bytes,
    Positive,
    Switch,
    UserPath,
    comma_separated,
    json_text,
    listed,
    unset_by,
)
from gateway.config.paths import read_text
from gateway.config.spellings import Name, names

DURATION = re.compile(r"(\d+(?:\.\d+)?)\s*([smhd]?)", re.IGNORECASE)
# Or a comment, or a backslash that ends a line. shlex would take the `#` of `a#b` for a comment.
QUOTED_OR_NO_WORD = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*'|\\\S)|(?<!\S)#.*|\\[ \t\r]*\n""")
TEMPLATE_SETTINGS = {"chat_template_file", "template_text"}
SOURCE_FLAGS = ["-m", "-hf", "-hfr", "--hf-repo", "-mu", "--model-url"]


def _words(value: Any) -> Any:
    """As a shell would split a command that is typed over several lines. Nothing is expanded."""
    if not isinstance(value, str):
        return value
    return shlex.split(QUOTED_OR_NO_WORD.sub(lambda found: found[1] or " ", value))


def _seconds(value: Any) -> float:
    if not (match := DURATION.fullmatch(str(value).strip())):
        raise ValueError(f"{value!r} is not a time such as 90s, 30m or 2h")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2].lower()]


Seconds = Annotated[float, BeforeValidator(_seconds)]
Names = Annotated[list[str], BeforeValidator(listed)]
Aliases = Annotated[list[str], BeforeValidator(comma_separated)]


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
            is_served = issubclass(cls, ServedSettings)
            spelt = [k for k, name in names(cls).items() if isinstance(name, Name) and is_served]
            nearest = difflib.get_close_matches(key, spelt or cls.model_fields, n=1, cutoff=0.4)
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
    idle_unload: Annotated[Seconds | None, unset_by("-1")] = Field(
        None,
        description="unload a model that has been idle this long, such as 30m",
        examples=["--sleep-idle-seconds"],
    )


class LocalModel(Section, ServedSettings):
    """A model that this gateway runs: in the engine from its `source`, or by its `command`."""

    name: Annotated[str, Field(min_length=1)] | None = None
    alias: Aliases = Field([], examples=["-a"])
    source: str | None = Field(None, examples=["--model", *SOURCE_FLAGS])
    hf_file: str | None = Field(None, examples=["-hff"])
    command: Annotated[list[str], BeforeValidator(_words), Field(min_length=1)] | None = None
    pin: Switch = False
    load_on_startup: Switch = False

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
        engine_only = self.model_fields_set & {*ModelSettings.model_fields, "chat_template_file"}
        if self.command and engine_only:
            raise ValueError(f"'{min(engine_only)}' is the engine's: put its flag in the 'command'")
        return self

    @property
    def served_name(self) -> str:
        with suppress(StartupError):  # a missing file is that model's own failure, when it loads
            return self.name or display_name(self.source or "")
        return model_stem(PurePath(self.source or ""))

    def named(self, names: list[str], hf_file: str | None) -> Self:
        """With more names, and a `source` that says all there is to fetch."""
        name, *aliases = [*filter(None, [self.name]), *names] or [""]
        update: Json = {"name": name or None, "alias": [*aliases, *self.alias]}
        if (file := hf_file or self.hf_file) and self.source:
            url = f"hf://{self.source.partition(':')[0]}/blob/main/{file}"
            update |= {"source": url, "name": name or self.source, "hf_file": None}
        return self.model_copy(update=update)


class Settings(Section, ServedSettings):
    version: Literal[1] = 1
    alias: Aliases = Field([], description="the name of a lone --model", examples=["-a"])
    hf_file: str | None = Field(None, description="its file in its repo", examples=["-hff"])
    model: Annotated[list[LocalModel], BeforeValidator(listed)] = Field(
        [],
        description="a GGUF path or a Hugging Face owner/repo[:quant]",
        examples=SOURCE_FLAGS,
    )
    models_preset: UserPath | None = Field(None, description="llama-server's INI file of models")
    models_dir: UserPath | None = Field(None, description="a folder of models to load on demand")
    upstream: Annotated[list[Upstream], BeforeValidator(listed)] = Field(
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
    cache_ram: Annotated[Bytes | None, unset_by("-1")] = Field(
        None, description="the RAM tier's budget", examples=["-cram"]
    )
    cache_disk: Bytes | None = Field(None, description="the disk tier's budget")
    cache_dir: UserPath = Field(
        platformdirs.user_cache_path("warmslot"),
        description="holds the disk tier, converted models and the list of slot files",
    )
    redis: SecretStr | None = Field(
        None, description="the URL of the Redis that holds the prefix map"
    )
    overflow: Annotated[Literal["error", "trim"], LOWERED] = Field(
        "error", description="error or trim"
    )
    warm: Annotated[list[UserPath], BeforeValidator(listed)] = Field(
        [], description="a file with a system prompt to keep cached"
    )
    default_model: str | None = Field(None, description="serves requests for an unknown model")
    aliases: Annotated[dict[str, str], BeforeValidator(json_text)] = {}
    api_key: SecretStr | None = Field(None, description="one admin key, with no config file needed")
    other_api_keys: list[SecretStr] = []
    """The rest of an --api-key that lists several."""
    api_key_file: UserPath | None = Field(None, description="a file with an admin key on each line")
    keys: Annotated[list[Key], BeforeValidator(json_text)] = []
    allow_anonymous: Switch = Field(False, description="listen beyond loopback without keys")
    allow_host: Names = Field([], description="a host name that keyless clients may use")
    allow_origin: Names = Field([], description="a web origin that may call a keyless gateway")
    max_queue: Positive = Field(1024, description="requests that may wait")
    drain_seconds: float = Field(30, ge=0, description="how long streams may go on after SIGTERM")
    drop_billing_header: Switch = Field(True, description="drop Claude Code's billing block")
    rewrite_late_system: Switch = Field(
        True, description="turn refused mid-list system messages into user text"
    )
    fit_history: Switch = Field(
        True, description="change what else a template would refuse or drop"
    )

    _needless: list[str] = PrivateAttr([])

    @field_validator("keys")
    @classmethod
    def _distinct_names(cls, keys: list[Key]) -> list[Key]:
        # A key without a team has a cache scope of its own, which is told apart by its name.
        if len({key.name for key in keys}) < len(keys):
            raise ValueError("two keys have the same name")
        return keys

    @field_validator("model")
    @classmethod
    def _named(cls, models: list[LocalModel], earlier: ValidationInfo) -> list[LocalModel]:
        names, file = earlier.data.get("alias", []), earlier.data.get("hf_file")
        distinct = [model for at, model in enumerate(models) if model not in models[:at]]
        if (names or file) and len(distinct) > 1:
            flag = "--alias" if names else "--hf-file"
            raise ValueError(f"{flag} is for one model. With several, use [[model]] tables.")
        return [model.named(names, file) for model in distinct]

    @model_validator(mode="after")
    def _models_can_run(self) -> Self:
        taken: set[str] = set()
        for model in self.local_models():
            own = {name := model.served_name, *model.alias}
            if twice := own & taken:
                raise ValueError(
                    f"Two models have the same name or alias, '{min(twice)}'. Give one of them "
                    "another 'name', in a [[model]] table."
                )
            taken |= own
            if not model.command and (conflict := model.conflict()):
                raise ValueError(f"{name}: {conflict}")
        return self

    def local_models(self) -> list[LocalModel]:
        """Each with the top-level settings that its own table does not replace."""
        shared = {name: getattr(self, name) for name in ServedSettings.model_fields}
        return [
            model.model_copy(
                update={k: shared[k] for k in shared.keys() - replaced_by(model.model_fields_set)}
            )
            for model in self.model
        ]

    def noting(self, needless: list[str]) -> Self:
        self._needless = needless + ["--alias"] * bool(self.alias and not self.model)
        return self

    @property
    def notice(self) -> str:
        """One line for start-up, or nothing."""
        flags = ", ".join(dict.fromkeys(self._needless))
        return flags and f"Not needed here, and ignored: {flags}"

    def api_keys(self) -> list[SecretStr]:
        """The admin keys that are given outside `[[keys]]`."""
        lines = read_text(self.api_key_file).splitlines() if self.api_key_file else []
        filed = [SecretStr(key) for key in map(str.strip, lines) if key and key[0] != "#"]
        if self.api_key_file and not filed:
            raise StartupError(f"{self.api_key_file} holds no key.")
        return [*dict.fromkeys(filter(None, [self.api_key, *self.other_api_keys, *filed]))]

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


def replaced_by(keys: Collection[str]) -> set[str]:
    """The settings that a source with these keys overrides. There is one template, in any form."""
    return {*keys, *(TEMPLATE_SETTINGS if TEMPLATE_SETTINGS.intersection(keys) else ())}


def overlaid(lower: Json, upper: Json) -> Json:
    return {key: value for key, value in lower.items() if key not in replaced_by(upper)} | upper


def normal_keys(values: Json) -> Json:
    return {key.lower().replace("-", "_"): value for key, value in values.items()}
