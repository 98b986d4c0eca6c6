"""Makes flags out of the settings, so that each is declared once."""

import argparse
import difflib
import os
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from engine.protocol.errors import StartupError
from gateway.config import loading
from gateway.config.settings import Settings

Run = Callable[[argparse.Namespace], Awaitable[None]]


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        """One line, instead of a screen of usage."""
        unknown = message.removeprefix("unrecognized arguments: ").split()[0].partition("=")[0]
        flags = [_flag(name) for name in Settings.model_fields]
        nearest = difflib.get_close_matches(unknown, flags, n=1) if unknown[0] == "-" else []
        raise StartupError(message + (f"; did you mean {nearest[0]}?" if nearest else ""))


if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[Parser]
else:
    Commands = Any


def command(commands: Commands, name: str, run: Run, settings: Collection[str] = ()) -> Parser:
    """A subcommand described by the docstring of `run`, with a flag for each of `settings`."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    parser.add_argument(
        "--config",
        type=lambda path: Path(path).expanduser(),
        default=os.environ.get("WARMSLOT_CONFIG") or None,
        help="a TOML file of settings",
    )
    for setting in settings:
        field = Settings.model_fields[setting]
        if not field.description:
            continue
        options: dict[str, Any] = {"help": field.description, "default": argparse.SUPPRESS}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif isinstance(field.default, list):
            options |= {"action": "append", "help": f"{field.description}; repeatable"}
        parser.add_argument(_flag(setting), *field.examples or (), dest=setting, **options)
    return parser


def settings_of(arguments: argparse.Namespace) -> Settings:
    flags = {
        name: value for name, value in vars(arguments).items() if name in Settings.model_fields
    }
    return loading.load(arguments.config, flags)


def _flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
