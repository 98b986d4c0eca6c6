"""Reads the settings from the flags, the variables, the config file and a preset."""

import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine.protocol.errors import Json, RequestError, StartupError
from engine.protocol.values import listed
from gateway.config import presets
from gateway.config.paths import beside, read_text
from gateway.config.settings import LocalModel, ServedSettings, Settings, overlaid, replaced_by
from gateway.config.spellings import Name, Reading, look_up

__all__ = ["load", "read_text"]

PREFIX = "WARMSLOT_"


def load(
    file: Path | None, flags: Json | Iterable[tuple[str, Any]], *, text: str | None = None
) -> Settings:
    """Flags win over variables, and variables over the file. `text` stands in for its content."""
    needless: list[str] = []

    def read(section: type[ServedSettings], pairs: Iterable[tuple[str, Any]]) -> Json:
        values = Reading(section, needless=needless).add_all(pairs).values
        if section is Settings and "model" in values:
            values["model"] = [
                read(LocalModel, model.items()) if isinstance(model, dict) else model
                for model in listed(values["model"])
            ]
        return values

    try:
        values = beside(file, read(Settings, _parse(file, text).items())) if file else {}
        flagged = read(Settings, flags.items() if isinstance(flags, dict) else flags)
        values = overlaid(overlaid(values, read(Settings, _variables())), flagged)
        settings = Settings(**values)
        if settings.models_preset or settings.models_dir:
            models = [
                *listed(values.get("model", [])),
                *_listed_models(settings, flagged, needless),
            ]
            settings = Settings(**values | {"model": models})
    except ValidationError as error:
        raise StartupError(RequestError.invalid(error).message) from None
    except ValueError as error:
        raise StartupError(str(error)) from None
    return settings.noting(needless)


def _parse(file: Path, text: str | None) -> Json:
    try:
        return tomllib.loads(text or read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{file} is not valid TOML: {error}") from None


def _variables() -> Iterable[tuple[str, Any]]:
    for variable, value in os.environ.items():
        key = variable.upper().removeprefix(PREFIX).lower()
        is_ours = variable.upper().startswith(PREFIX) and isinstance(look_up(Settings, key), Name)
        if is_ours and value:
            is_list = key in ("upstream", "allow_host", "allow_origin")
            yield key, value.replace(",", " ").split() if is_list else value


def _listed_models(settings: Settings, flagged: Json, needless: list[str]) -> list[Json]:
    """A preset's sections apply to the models of --models-dir too."""
    found = presets.models_in(settings.models_dir) if settings.models_dir else {}
    if not settings.models_preset:
        return [*found.values()]
    preset = presets.read_preset(settings.models_preset)
    needless += preset.needless
    shared = replaced_by(flagged) & ServedSettings.model_fields.keys()
    return preset.tables(found, shared)
