"""Reads the settings from the flags, the variables and the config file."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from engine.protocol.errors import Json, RequestError, StartupError
from gateway.config.settings import Settings, expanded, normal_keys

PATH_KEYS = ("model", "source", "cache_dir", "chat_template_file", "warm", "ca_file")


def load(file: Path | None, flags: Json, *, text: str | None = None) -> Settings:
    """Flags win over variables, and variables over the file. `text` stands in for its content."""
    try:
        variables = EnvSettingsSource(Settings)()
        for key in ("upstream", "allow_host", "allow_origin"):
            if key in variables:
                variables[key] = variables[key].replace(",", " ").split()
        return Settings(**(_read(file, text) if file else {}) | variables | flags)
    except ValidationError as error:
        raise StartupError(RequestError.invalid(error).message) from None
    except ValueError as error:
        raise StartupError(str(error)) from None


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _read(file: Path, text: str | None) -> Json:
    try:
        return _beside(file, tomllib.loads(text or read_text(file)))
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{file} is not valid TOML: {error}") from None


def _beside(file: Path, table: Json) -> Json:
    """The table, with its relative paths starting from the file's folder."""

    def placed(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [placed(key, item) for item in value]
        if isinstance(value, dict) and key in ("upstream", "model"):
            return _beside(file, value)
        if not (isinstance(value, str) and key in PATH_KEYS):
            return value
        path = file.parent / expanded(Path(value.strip()))
        return (
            str(path) if key not in ("model", "source") or path.exists() else value
        )  # or it names a repo

    return {key: placed(key, value) for key, value in normal_keys(table).items()}
