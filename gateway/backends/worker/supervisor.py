"""Starts a worker process, and starts it again whenever it dies."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from engine.models.names import local_path
from engine.protocol.errors import StartupError
from engine.protocol.settings import WorkerSettings

SAVE_SECONDS = 60  # for writing the cache to disk at shutdown
STEADY_SECONDS = 10  # a worker that lived this long is restarted at once
BACKOFF_SECONDS = (0.25, 30.0)

log = logging.getLogger(__name__)


async def fetch_model(spec: str, cache_dir: Path) -> Path:
    return local_path(spec) or Path(await ask_engine("engine.models", spec, str(cache_dir)))


async def ask_engine(module: str, *arguments: str) -> str:
    """The output of one of the engine's commands, which shows its own progress and errors."""
    process = await _python(module, *arguments)
    try:
        output, _ = await process.communicate()
    finally:
        _kill(process)
    if process.returncode:
        raise SystemExit(1)
    return output.decode().strip()


class Supervisor:
    def __init__(self, name: str, settings: WorkerSettings) -> None:
        self.name = name
        self.settings = settings
        self.restarts = 0
        self.problem: str | None = None
        self.is_failing = False
        """It cannot start, so there is no point in waiting for it."""
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        self._process = process = await _python("engine")
        assert process.stdin and process.stdout
        process.stdin.write(self.settings.model_dump_json().encode() + b"\n")
        reason = ""
        async for line in process.stdout:
            if line == b"ready\n":
                return
            reason = line.decode(errors="replace").strip()
        status = await process.wait()
        raise StartupError(
            reason or f"{self.name} died while it loaded the model (status {status})."
        )

    async def keep_running(self, on_restart: Callable[[], None]) -> None:
        shortest, longest = BACKOFF_SECONDS
        delay = 0.0
        while self._process:
            started = time.monotonic()
            self.problem = f"it exited with status {await self._process.wait()}"
            if time.monotonic() - started > STEADY_SECONDS:
                delay = 0.0
            while self.problem:
                log.warning("%s: %s; restarting in %g s", self.name, self.problem, delay)
                await asyncio.sleep(delay)
                delay = min(longest, max(shortest, 2 * delay))
                self.restarts += 1
                try:
                    await self.start()
                    self.problem = None
                except (StartupError, OSError) as error:
                    self.problem = str(error)
                self.is_failing = self.problem is not None
            on_restart()

    def kill(self) -> None:
        if self._process and not self.problem:
            _kill(self._process)

    async def stop(self, *, is_ready: bool = True) -> None:
        if process := self._process:
            assert process.stdin
            process.stdin.close()
            patience = self.settings.drain_seconds + SAVE_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(patience if is_ready and not self.problem else 0):
                    await process.wait()
            _kill(process)
            await process.wait()


async def _python(module: str, *arguments: str) -> asyncio.subprocess.Process:
    # -P keeps a folder named `engine` in the user's working directory from being imported.
    command = (sys.executable, "-P", "-m", module, *arguments)
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)


def _kill(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            process.kill()
