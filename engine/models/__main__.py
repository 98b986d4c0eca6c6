"""`python -m engine.models SPEC CACHE_DIR` prints the path of the model's GGUF file.

It is a command because converting loads llama.cpp, which the gateway's process never does.
"""

import argparse
import signal
import sys
from pathlib import Path

from engine.models.resolve import resolve
from engine.protocol.errors import StartupError


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m engine.models")
    parser.add_argument("spec", help="a GGUF path, or a Hugging Face owner/repo[:quant]")
    parser.add_argument("cache_dir", type=Path, help="the folder that keeps converted models")
    arguments = parser.parse_args()
    try:
        print(resolve(arguments.spec, arguments.cache_dir))
    except StartupError as error:
        sys.exit(" ".join(str(error).splitlines()))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
