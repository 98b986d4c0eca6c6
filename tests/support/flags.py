"""Command lines, read in this process."""

import shlex

from engine.protocol.settings import ModelSettings
from gateway.cli import doctor, serve
from gateway.cli.flags import Parser, settings_of

PARSER = Parser(prog="warmslot")
COMMANDS = PARSER.add_subparsers()
for module in (serve, doctor):
    module.add_commands(COMMANDS)


def parsed(line, command="serve"):
    return settings_of(PARSER.parse_args([command, *shlex.split(line)]))


def worker_settings(line):
    """Those that the line changes, as they reach a worker."""
    [model] = parsed(f"-m any/repo {line}").local_models()
    sent = ModelSettings(**model.model_dump(include={*ModelSettings.model_fields}))
    return ModelSettings.model_validate_json(sent.model_dump_json()).model_dump(
        exclude_defaults=True
    )
