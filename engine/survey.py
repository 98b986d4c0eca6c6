"""Reads a worker's settings from standard input, and prints a `Survey`, or why it cannot start."""

import sys

from engine.protocol.errors import StartupError
from engine.protocol.settings import WorkerSettings
from engine.protocol.survey import Memory, Survey
from engine.worker.loading import load

if __name__ == "__main__":
    try:
        loaded = load(WorkerSettings.model_validate_json(sys.stdin.readline()))
    except (StartupError, OSError) as error:
        print(error)
        sys.exit(1)
    least = Memory(ram=loaded.model.weight_bytes)
    print(Survey(least=least, gpu_memory=0, plan=f"on {loaded.device}").model_dump_json())
