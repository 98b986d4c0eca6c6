"""What a worker does for itself once a second: hand memory back, and look for a hang."""

import asyncio
import ctypes
import os
import re
import sys

from engine.worker.watchdog import Watchdog

LOOK_SECONDS = 1.0
WORTH_TRIMMING_BYTES = 4 * 2**20


async def die_if_hung(watchdog: Watchdog) -> None:
    """The HTTP thread would go on answering the gateway's checks."""
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        if watchdog.finds_it_hung():
            print("The thread that runs the model hangs, so the worker ends.", file=sys.stderr)
            os._exit(1)


class Trimmer:
    """glibc keeps what large requests have freed, in an arena for each thread."""

    def __init__(self) -> None:
        self._handled = 0
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)

    def note(self, size: int) -> None:
        """A request and its answer had that many bytes."""
        before, self._handled = self._handled, self._handled + size
        if before < WORTH_TRIMMING_BYTES <= self._handled:
            asyncio.get_running_loop().call_later(LOOK_SECONDS, self._give_back)

    def _give_back(self) -> None:
        self._handled = 0
        re.purge()  # it counts its patterns, not their bytes, and some spell out a client's tools
        if self._trim:
            asyncio.get_running_loop().run_in_executor(None, self._trim, 0)
