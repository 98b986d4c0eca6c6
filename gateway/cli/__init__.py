"""The `warmslot` command."""

import logging
import sys
from importlib.metadata import version

import uvloop

from engine.protocol.errors import StartupError
from gateway.cli import admin, doctor, serve
from gateway.cli.flags import Parser


def main() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("gateway").setLevel(logging.INFO)
    parser = Parser(prog="warmslot", description="A prefix-cache gateway for llama.cpp.")
    parser.add_argument("--version", action="version", version=f"warmslot {version('warmslot')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serve, doctor, admin):
        module.add_commands(commands)
    try:
        arguments = parser.parse_args()
        uvloop.run(arguments.run(arguments))
    except StartupError as error:
        sys.exit(f"warmslot: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
