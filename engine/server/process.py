"""A worker process. It reads its settings from standard input, and stops when that closes.

Its one line of output is `ready`, or the reason why it could not start.
"""

import asyncio
import signal
import sys

import uvloop

from engine.llama.context import LlamaError
from engine.protocol.errors import StartupError
from engine.protocol.settings import WorkerSettings
from engine.server.app import serve


async def _run() -> None:
    settings = WorkerSettings.model_validate_json(sys.stdin.readline())
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()

    def hang_up() -> None:
        loop.remove_reader(sys.stdin)
        stop.set()

    loop.add_reader(sys.stdin, hang_up)
    await serve(settings, stop)


def main() -> None:
    # Ctrl-C and systemd signal every process at once, and the gateway must drain its streams first.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.setswitchinterval(0.0005)  # the decode thread must not queue behind HTTP work for long
    try:
        uvloop.run(_run())
    except LlamaError as error:
        print(f"llama.cpp cannot run this model at these sizes: {error}")
        sys.exit(1)
    except (StartupError, OSError) as error:
        print(error)
        sys.exit(1)
