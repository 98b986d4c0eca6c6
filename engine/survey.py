"""Reads a worker's settings from standard input, and prints a `Survey`, or why it cannot start."""

import sys

from engine.llama.context import LlamaError
from engine.protocol.errors import StartupError
from engine.protocol.settings import WorkerSettings
from engine.worker.surveying import survey

if __name__ == "__main__":
    try:
        print(survey(WorkerSettings.model_validate_json(sys.stdin.readline())).model_dump_json())
    except LlamaError as error:
        print(f"llama.cpp cannot run this model with these settings: {error}")
        sys.exit(1)
    except (StartupError, OSError) as error:
        print(error)
        sys.exit(1)
