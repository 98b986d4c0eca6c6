"""A worker process. It reads its settings from standard input, and stops when that closes.

Any later line is the number of models that are busy on this machine. Its one line of output is
`ready`, or the reason why it could not start.
"""

import asyncio
import os
import signal
import sys

import uvloop

from engine.llama.context import LlamaError
from engine.protocol.errors import StartupError
from engine.protocol.settings import WorkerSettings
from engine.server.app import serve
from engine.worker.loading import load


async def _run() -> None:
    loaded = load(WorkerSettings.model_validate_json(sys.stdin.readline()))
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()

    def listen() -> None:
        if not (said := os.read(sys.stdin.fileno(), 2**16)):
            loop.remove_reader(sys.stdin)
            stop.set()
        elif loaded.cores:
            loaded.cores.busy_models = int(said.split()[-1])

    loop.add_reader(sys.stdin, listen)
    await serve(loaded, stop)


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
