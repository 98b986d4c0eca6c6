"""Makes flags out of the settings, so that each is declared once."""

import argparse
import difflib
import os
import re
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from engine.protocol.errors import StartupError
from engine.protocol.values import comma_separated
from gateway.config import loading
from gateway.config.settings import Settings
from gateway.config.spellings import Name, holds, look_up, names

Run = Callable[[argparse.Namespace], Awaitable[None]]

NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)")
# Whether these take a value depends on the age of the command line, or on whose it is.
OPTIONAL_VALUES = {
    **dict.fromkeys(["-fa", "--flash-attn", "-rea", "--reasoning", "-fit", "--fit"], "on"),
    **dict.fromkeys(["--log-colors", "--slots"], "true"),
}
WITH_A_MODEL = ("alias", "hf_file")


class Parser(argparse.ArgumentParser):
    """It reads the settings' flags itself. argparse would take `-ctk` for `-c tk`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)
        self.settings: Collection[str] = ()

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        if not self.settings or args is None:
            return super().parse_known_args(args, namespace)
        words, flags, rest = deque(args), [], []
        while words:
            typed, is_joined, joined = (word := words.popleft()).partition("=")
            own = self._option_string_actions.get(typed)
            if not word.startswith("-") or (own and own.dest not in self.settings):
                rest.append(word)
            else:
                flags.append(self._read(typed, joined if is_joined else None, words))
        arguments, unknown = super().parse_known_args(rest, namespace)
        arguments.flags = flags
        return arguments, unknown

    def _read(self, typed: str, value: str | None, words: deque[str]) -> tuple[str, str]:
        if typed == "--draft" and words and words[0].isdecimal():
            typed = "--draft-max"  # llama-server's
        name = look_up(Settings, typed)
        is_foreign = name and not isinstance(name, Name) and "model" not in self.settings
        if name is None or is_foreign:
            self._refuse_unknown(typed)
        if isinstance(name, Name) and name.setting not in self.settings:
            has_flag = Settings.model_fields[name.setting].description
            place = "`warmslot serve`" if has_flag else "the config file"
            place = "`warmslot` alone" if typed == "--version" else place
            self.error(f"{typed} is for {place}, not for `{self.prog}`")
        if value is not None or name.is_switch:
            return typed, "true" if value is None else value
        has_value = words and (not words[0].startswith("-") or NUMBER.fullmatch(words[0]))
        if not has_value and (implied := OPTIONAL_VALUES.get(typed.replace("_", "-"))):
            return typed, implied
        if not words or self._is_flag(words[0].partition("=")[0]):
            self.error(f"{typed} needs a value")
        value = words.popleft()
        if typed == "--lora-scaled" and words and NUMBER.fullmatch(words[0]):
            value += f":{words.popleft()}"  # as older builds have it
        return typed, value

    def _is_flag(self, word: str) -> bool:
        is_known = word in self._option_string_actions or look_up(Settings, word) is not None
        return word.startswith("-") and is_known

    def _refuse_unknown(self, typed: str) -> NoReturn:
        flags = [flag for setting in self.settings for flag in _flags(setting)]
        nearest = difflib.get_close_matches(typed, flags, n=1)
        self.error(f"unknown flag {typed}" + (f"; did you mean {nearest[0]}?" if nearest else ""))

    def error(self, message: str) -> NoReturn:
        """One line, instead of a screen of usage."""
        raise StartupError(message)


if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[Parser]
else:
    Commands = Any


def command(commands: Commands, name: str, run: Run, settings: Collection[str] = ()) -> Parser:
    """A subcommand described by the docstring of `run`, with a flag for each of `settings`."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run, flags=[])
    parser.add_argument(
        "--config",
        type=lambda path: Path(path).expanduser(),
        default=os.environ.get("WARMSLOT_CONFIG") or None,
        help="a TOML file of settings",
    )
    fields = Settings.model_fields
    wanted = {*settings, *(WITH_A_MODEL if "model" in settings else ())}
    # The gateway's own settings are declared last, and matter first.
    ordered = sorted(fields, key=lambda key: key not in Settings.__annotations__)
    parser.settings = [key for key in ordered if key in wanted and fields[key].description]
    for key in parser.settings:  # for --help
        field = fields[key]
        shape: Any = {"action": "store_true"} if holds(field, bool) else {"metavar": "VALUE"}
        described = f"{field.description}{'; repeatable' * holds(field, list)}"
        parser.add_argument(*_flags(key), dest=key, help=described, **shape)
    parser.usage = "%(prog)s [FLAG ...]" if "model" in settings else None
    return parser


def settings_of(arguments: argparse.Namespace) -> Settings:
    flags = arguments.flags
    # llama-server takes lists of keys. In a variable or a file, a comma is part of the one key.
    given = [
        value for typed, value in flags if look_up(Settings, typed) is names(Settings)["api_key"]
    ]
    keys = [*given, *comma_separated(given)]
    return loading.load(arguments.config, [*flags, *[("other_api_keys", keys)] * bool(keys)])


def _flags(setting: str) -> list[str]:
    known = names(Settings).values()
    return [name.flag for name in known if isinstance(name, Name) and name.setting == setting]
