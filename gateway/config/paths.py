"""Reads files of settings, and makes the paths in them start from their folder."""

from pathlib import Path
from typing import Any

from engine.protocol.errors import Json, StartupError
from engine.protocol.settings import adapter_tables
from engine.protocol.values import expanded

MODEL_KEYS = ("model", "source")
PATH_KEYS = (
    *MODEL_KEYS, "cache_dir", "chat_template_file", "warm", "ca_file", "path", "api_key_file",
    "models_preset", "models_dir",
)  # fmt: skip


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StartupError(f"Cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StartupError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def beside(file: Path, table: Json) -> Json:
    def placed(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [placed(key, item) for item in value]
        if isinstance(value, dict) and key in ("upstream", "model", "lora"):
            return beside(file, {key.lower().replace("-", "_"): one for key, one in value.items()})
        if not (isinstance(value, str) and key in PATH_KEYS):
            return value
        path = file.parent / expanded(Path(value.strip()))
        may_name_a_repo = key in MODEL_KEYS and not (value.strip() and path.exists())
        return value if may_name_a_repo else str(path)

    return {
        key: placed(key, adapter_tables(value) if key == "lora" else value)
        for key, value in table.items()
    }
