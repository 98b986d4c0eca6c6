"""The forms in which people write a setting's value, llama-server's among them."""

import csv
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

QUANTITY = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?b)?", re.IGNORECASE)
SWITCH_WORDS = dict.fromkeys(("on", "enabled", "true", "yes", "1"), True) | dict.fromkeys(
    ("off", "disabled", "false", "no", "0"), False
)


@dataclass(frozen=True)
class Spelling:
    """Flags that give a setting in another form, which `read` turns into the setting's own."""

    flags: str
    read: Callable[[Any], Any]
    is_switch: bool = False


def word(value: Any) -> str:
    return str(value).strip().lower()


def lowered(value: Any) -> Any:
    return word(value) if isinstance(value, str) else value


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def comma_separated(value: Any) -> list[Any]:
    """An item that has a comma of its own goes in double quotes."""

    def items(one: Any) -> list[Any]:
        if not isinstance(one, str):
            return [one]
        return [item.strip() for row in csv.reader(one.splitlines()) for item in row]

    return [item for one in listed(value) for item in items(one) if item != ""]


def is_on(value: Any) -> bool:
    if word(value) not in SWITCH_WORDS:
        raise ValueError(f"{value!r} is neither on nor off")
    return SWITCH_WORDS[word(value)]


def is_off(value: Any) -> bool:
    return not is_on(value)


def unset_by(*words: str) -> BeforeValidator:
    return BeforeValidator(lambda value: None if word(value) in words else value)


def json_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path} names no user's home; did you mean ~/{str(path)[1:]}?") from None


def _quantity(value: Any, bare_unit: int) -> int:
    match = QUANTITY.fullmatch(str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a size such as 512MiB, 4g or 32k")
    number, prefix, suffix = match.groups()
    unit = 1024 ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1 if suffix else bare_unit
    return int(float(number) * unit)


def _mode(value: Any) -> str:
    if word(value) in ("auto", "-1"):
        return "auto"
    if word(value) not in SWITCH_WORDS:
        raise ValueError(f"{value!r} is not on, off or auto")
    return "on" if is_on(value) else "off"


LOWERED = BeforeValidator(lowered)
Bytes = Annotated[int, BeforeValidator(lambda value: _quantity(value, 2**20))]
TokenCount = Annotated[int, BeforeValidator(lambda value: _quantity(value, 1))]
Positive = Annotated[int, Field(gt=0)]
Switch = Annotated[bool, BeforeValidator(is_on)]
Mode = Annotated[Literal["on", "off", "auto"], BeforeValidator(_mode)]
Verbatim = Annotated[str, StringConstraints(strip_whitespace=False)]
UserPath = Annotated[Path, AfterValidator(lambda path: expanded(path).absolute())]
