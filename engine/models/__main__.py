"""`python -m engine.models SPEC CACHE_DIR` prints the path of the model's GGUF file.

If it fails, it prints the reason instead, and exits with 1. Progress goes to standard error.
It is a command because converting loads llama.cpp, which the gateway's process never does.
"""

import argparse
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from engine.models.resolve import resolve
from engine.protocol.errors import StartupError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m engine.models")
    parser.add_argument("spec", help="a GGUF path, or a Hugging Face owner/repo[:quant]")
    parser.add_argument("cache_dir", type=Path, help="the folder that keeps converted models")
    arguments = parser.parse_args()
    for number in STOP_SIGNALS:
        signal.signal(number, _stop)
    try:
        print(resolve(arguments.spec, arguments.cache_dir))
    except StartupError as error:
        _fail(str(error))
    except KeyboardInterrupt as stop:
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
    except Exception as error:
        traceback.print_exc()
        _fail(f"Cannot fetch {arguments.spec}: {type(error).__name__}: {error}")


def _stop(number: int, _: object) -> NoReturn:
    """The hub's client stops its threads and removes its partial file only for this exception."""
    for other in STOP_SIGNALS:  # Ctrl-C brings both, and the second must not cut that short
        signal.signal(other, lambda *_: None)
    raise KeyboardInterrupt(number)


def _fail(reason: str) -> NoReturn:
    print(" ".join(reason.splitlines()))
    sys.exit(1)


if __name__ == "__main__":
    main()
