"""llama-server's ways to list models: a `--models-preset` file, and a `--models-dir`."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from engine.models.names import hub_name, model_stem, models_among
from engine.protocol.errors import Json, RequestError, StartupError
from engine.protocol.values import listed
from gateway.config.paths import beside, read_text
from gateway.config.settings import LocalModel, Settings, overlaid
from gateway.config.spellings import Name, Reading, look_up

FOR_ALL = "*"
# As in llama-server, a comment may begin anywhere, and a value has one line.
HEADER = re.compile(r"\[(?P<name>[^]]*)]\s*([;#].*)?")
ENTRY = re.compile(r"(?P<key>[\w.-]+)\s*=\s*(?P<value>[^;#]*?)\s*([;#].*)?")
QUOTED = re.compile(r"""(["'])([^"']*)\1""")
QUANT = re.compile(r"(?<=:)([^:]*[-.])?(\w+)$")
# A variable is named after its flag, but for these.
VARIABLES = {
    "BATCH": "batch-size",
    "UBATCH": "ubatch-size",
    "ROPE_SCALING_TYPE": "rope-scaling",
    "N_PARALLEL": "parallel",
    "THINK": "reasoning-format",
    "THINK_BUDGET": "reasoning-budget",
    "THINK_BUDGET_MESSAGE": "reasoning-budget-message",
    "ENDPOINT_METRICS": "metrics",
    "ENDPOINT_PROPS": "props",
    "ENDPOINT_SLOTS": "slots",
    "STATIC_PATH": "path",
    "CHECKPOINT_MIN_SPACING_NT": "checkpoint-min-step",
    "SPEC_DRAFT_HF_REPO": "spec-draft-hf",
    "SPEC_DRAFT_CACHE_TYPE_K": "spec-draft-type-k",
    "SPEC_DRAFT_CACHE_TYPE_V": "spec-draft-type-v",
    "LLAMA_API_KEY": "api-key",
    "MTMD_BACKEND_DEVICE": "mmproj-device",
}


@dataclass
class Preset:
    file: Path
    sections: dict[str, Json] = field(default_factory=dict)
    needless: list[str] = field(default_factory=list)

    def tables(self, others: dict[str, Json], flagged: Collection[str]) -> list[Json]:
        """The `others`, by name, and its own models. The `flagged` settings win over the file's."""
        tables = []
        for name in {**others, **self.sections}:
            if name != FOR_ALL:
                own = overlaid(self.sections.get(FOR_ALL, {}), self.sections.get(name, {}))
                own = {key: value for key, value in own.items() if key not in flagged}
                tables.append(others[name] | own if name in others else self._new(name, own))
        return tables

    def _new(self, name: str, table: Json) -> Json:
        if "source" not in table and not hub_name(name):
            raise StartupError(f"{self.file} [{name}]: give it a 'model' or an 'hf-repo'.")
        # llama-server's clients know it by its quant in capitals, without a prefix such as UD-.
        usual = QUANT.sub(lambda match: match[2].upper(), name)
        if usual not in self.sections:
            table["alias"] = [*listed(table.get("alias", [])), usual]
        return {"source": name} | table | {"name": name}


def read_preset(file: Path) -> Preset:
    preset, readings, section = Preset(file), dict[str, Reading](), None
    for number, line in enumerate(map(str.strip, read_text(file).splitlines()), 1):
        if header := HEADER.fullmatch(line):
            if (section := header["name"].strip()) in readings or not section:
                raise StartupError(f"{file} line {number}: each [section] needs a name of its own.")
            readings[section] = Reading(LocalModel, needless=preset.needless)
        elif entry := ENTRY.fullmatch(line):
            key, quoted = entry["key"], QUOTED.fullmatch(entry["value"])
            if key.lower() == "version":
                continue
            if section is None:
                raise StartupError(f"{file} line {number}: put '{key}' under [*] or a [model].")
            try:
                _add(readings[section], key, quoted[2] if quoted else entry["value"])
            except ValueError as error:
                raise StartupError(f"{file} [{section}] {key}: {error}") from None
        elif line and line[0] not in ";#":
            raise StartupError(f"{file} line {number} is neither a [section] nor key = value.")
    preset.sections = {name: beside(file, reading.values) for name, reading in readings.items()}
    return preset


def _add(reading: Reading, key: str, value: str) -> None:
    key = key.removeprefix("LLAMA_ARG_")
    key = VARIABLES.get(key, key)
    if not look_up(LocalModel, key) and isinstance(name := look_up(Settings, key), Name):
        reading.needless.append(f"{name.flag} in a preset")  # it is the whole gateway's
        return
    if key.lower() == "slots":  # turns /slots on, whereas ours is a number
        reading.needless.append("--slots")
        return
    if key.lower() in ("command", "name"):
        raise ValueError("belongs in a [[model]] table of the config file")
    reading.add(key, value)
    try:  # now, while the key is known as it was typed
        LocalModel.model_validate({"source": "any/repo"} | reading.values)
    except ValidationError as error:
        problem = RequestError.invalid(error)
        raise ValueError(problem.message.removeprefix(f"{problem.param}: ")) from None


def models_in(folder: Path) -> dict[str, Json]:
    """Its GGUF files, and its folders that hold one, by name."""
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
        found = {model_stem(file): file for file in models_among(entries)} | {
            entry.name: entry
            for entry in entries
            if entry.is_dir() and models_among([*entry.glob("*")])
        }
    except OSError as error:
        raise StartupError(f"Cannot read --models-dir {folder}: {error.strerror}") from None
    return {name: {"name": name, "source": str(path)} for name, path in found.items()}
