"""Every name that a setting goes by, as a flag, a variable, or a key of a config or a preset."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from engine.protocol.errors import Json
from engine.protocol.values import Spelling, is_off, is_on, json_text, listed, word
from gateway.config.other_flags import OTHER_FLAGS, OtherFlag

NGRAM_DRAFTS = re.compile(r"(none|ngram-[\w-]+)(,ngram-[\w-]+)*")  # which we do anyway


@dataclass(frozen=True)
class Name:
    flag: str
    setting: str
    is_switch: bool
    read: Callable[[Any], Any] = lambda value: value


def key_of(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def holds(setting: FieldInfo, kind: type) -> bool:
    def is_in(annotation: Any) -> bool:
        origin = get_origin(annotation) or annotation
        is_container = origin in (list, tuple, dict)
        return origin is kind or (not is_container and any(map(is_in, get_args(annotation))))

    return is_in(setting.annotation)


@cache
def names(section: type[BaseModel]) -> dict[str, Name | OtherFlag]:
    """By `key_of`."""
    found: list[Name] = []
    for key, setting in section.model_fields.items():
        is_switch = holds(setting, bool)
        found += (Name(flag, key, is_switch) for flag in (flag_of(key), *(setting.examples or ())))
        if is_switch:
            found.append(Name(flag_of(f"no_{key}"), key, True, is_off))
        for form in (one for one in setting.metadata if isinstance(one, Spelling)):
            found += (Name(flag, key, form.is_switch, form.read) for flag in form.flags.split())
    others: dict[str, Name | OtherFlag] = {key_of(flag.name): flag for flag in OTHER_FLAGS}
    return others | {key_of(name.flag): name for name in found}


def look_up(section: type[BaseModel], typed: str) -> Name | OtherFlag | None:
    """Case matters only between such flags as -c and -C."""
    known = names(section)
    return known.get(key_of(typed)) or known.get(key_of(typed).lower())


@dataclass
class Reading:
    """Gathers one source's settings under their own names."""

    section: type[BaseModel]
    values: Json = field(default_factory=dict)
    needless: list[str] = field(default_factory=list)

    def add_all(self, pairs: Iterable[tuple[str, Any]]) -> "Reading":
        for typed, value in pairs:
            try:
                self.add(typed, value)
            except ValueError as error:
                raise ValueError(f"{typed}: {error}") from None
        return self

    def add(self, typed: str, value: Any) -> None:
        """A list grows and an object is merged. Otherwise the last value wins."""
        name = look_up(self.section, typed)
        if name is None:  # validation names it, with its nearest match
            self.values[key_of(typed).lower()] = value
        elif isinstance(name, OtherFlag):
            self._add_other(name, value)
        elif name.setting == "slots" and word(value) in ("true", "false"):
            self.needless.append("--slots")  # llama-server's, which turns /slots on
        else:
            self._set(name.setting, name.read(value))

    def _set(self, key: str, value: Any) -> None:
        setting = self.section.model_fields[key]
        if key in self.values and holds(setting, list):
            value = [*listed(self.values[key]), *listed(value)]
        elif key in self.values and holds(setting, dict):
            earlier, value = json_text(self.values[key]), json_text(value)
            value = earlier | value if type(earlier) is type(value) is dict else value
        self.values[key] = value

    def _add_other(self, flag: OtherFlag, value: Any) -> None:
        if flag.is_switch and not is_on(value):
            key = key_of(flag.name)
            negated = key.removeprefix("no_") if key.startswith("no_") else f"no_{key}"
            if not isinstance(opposite := names(self.section).get(negated), OtherFlag):
                return
            flag = opposite
        is_ours = flag.name == "--spec-type" and NGRAM_DRAFTS.fullmatch(word(value))
        if flag.way_round and not is_ours:
            raise ValueError(
                f"Warmslot does not have llama-server's flag {flag.name}. {flag.way_round}"
            )
        self.needless.append(flag.name)
