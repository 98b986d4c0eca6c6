"""Runs a model in a llama-server of its own, from the `command` that the config gives."""

import asyncio
import os
import re
import secrets
import shlex
import shutil
import socket
from asyncio.subprocess import STDOUT, Process
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from engine.protocol.errors import RequestError, StartupError
from engine.protocol.survey import Memory, Survey
from gateway.backends.client import BackendError, Client
from gateway.backends.local import tether
from gateway.backends.local.command_line import CommandLine
from gateway.backends.local.launcher import SLOTS_FOLDER, Grant, Launcher, bytes_of, disk_budget
from gateway.backends.local.supervisor import Supervisor, python
from gateway.backends.profile import digest
from gateway.config.settings import LocalModel, Settings
from gateway.tasks import Tasks

POLL_SECONDS = 0.02
KEPT_OUTPUT_BYTES = 2**14
TOKEN = re.compile(r" (-hft|--hf-token) \S+")
ERROR_LINE = re.compile(r"^.*(\berror\b|\bfailed\b|^[\d.]* ?E ).*$", re.IGNORECASE | re.MULTILINE)


class CommandSupervisor(Supervisor):
    stop_seconds = tether.GRACE_SECONDS

    def __init__(self, name: str, folder: Path | None) -> None:
        super().__init__(name)
        self.words: list[str] = []
        self.variables: dict[str, str] = {}
        self.port = 0
        self._folder = folder
        self._key = secrets.token_hex(16)  # or anyone on this machine could get past the scopes
        self._output = b""
        self._tasks = Tasks()

    def connect(self) -> Client:
        return Client(f"http://127.0.0.1:{self.port}", key=self._key)

    async def _spawn(self) -> Process:
        variables = self.variables | {"LLAMA_API_KEY": self._key}
        script = ("-I", "-S", tether.__file__, *self.words)
        return await python(*script, stderr=STDOUT, env=variables, cwd=self._folder)

    async def _wait_until_ready(self, process: Process) -> None:
        self._output = b""
        reading, client = self._tasks.spawn(self._read_output(process)), self.connect()
        try:
            while process.returncode is None:
                with suppress(BackendError, RequestError, TimeoutError):
                    await asyncio.wait_for(client.get("/health"), 1)
                    return
                await asyncio.sleep(POLL_SECONDS)
        finally:
            await client.close()
        await asyncio.wait([reading], timeout=1)
        output = self._output.decode(errors="replace").strip()
        error = ERROR_LINE.search(output)  # the first is the cause of the others
        reason = error[0].strip() if error else output.rpartition("\n")[2]
        raise StartupError(f"Its command exited with status {process.returncode}: {reason[:500]}")

    async def _read_output(self, process: Process) -> None:
        """None of it is shown once it serves, since it can quote prompts."""
        while process.stdout and (data := await process.stdout.read(KEPT_OUTPUT_BYTES)):
            self._output = (self._output + data)[-KEPT_OUTPUT_BYTES:]


class CommandLauncher(Launcher):
    supervisors: list[CommandSupervisor]

    def __init__(
        self, model: LocalModel, settings: Settings, name: str, folder: Path | None
    ) -> None:
        """The command runs in `folder`."""
        super().__init__(model, settings)
        self.supervisors = [CommandSupervisor(name, folder)]
        self._folder = folder or Path.cwd()
        self._claim: BaseFileLock | None = None
        self._disk = 0

    @cached_property
    def _line(self) -> CommandLine:
        return CommandLine.read(self.model.command or [], self.model.served_name)

    def weight_bytes(self) -> int:
        with suppress(StartupError):
            return sum(bytes_of(self._folder / file) for file in self._line.model_files)
        return 0

    async def fetch(self, *, is_offline: bool = False) -> bool:
        program, *_ = self._line.words
        if not shutil.which(
            self._folder / program if os.sep in program else program,
            path=self._line.variables.get("PATH"),
        ):
            raise StartupError(f"Its command's program, {program}, was not found.")
        commands = sum(model.command is not None for model in self.settings.model)
        self._disk = disk_budget(self.settings) // commands
        return True

    async def survey(self, grant: Grant) -> Survey:
        for file in self._line.files:
            if not (self._folder / file).exists():
                raise StartupError(f"Its command names {file}, which was not found.")
        plan = TOKEN.sub("", f"run as {shlex.join(self._words('PORT', 'FOLDER'))}")
        weights = Memory(ram=self.weight_bytes())
        return Survey(least=weights, weights=weights, task=self.task(), gpu_memory=0, plan=plan)

    def configure(self, grant: Grant) -> None:
        [supervisor] = self.supervisors
        with socket.create_server(("127.0.0.1", 0)) as listener:
            supervisor.port = listener.getsockname()[1]
        supervisor.words = self._words(str(supervisor.port), str(self._slot_folder()))
        # Unlike flags, these yield to the command's own, and a build that lacks one ignores it.
        # With no RAM cache, idle slots keep their contents and every scope can have slot files.
        ours = {"LLAMA_ARG_ALIAS": self.model.served_name, "LLAMA_ARG_ENDPOINT_SLOTS": "1"}
        ours |= {"LLAMA_ARG_CACHE_RAM": "0"} if self._disk else {}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARMSLOT_")}
        supervisor.variables = ours | inherited | self._line.variables

    def task(self) -> str:
        words = {*(self.model.command or ())}
        if words & {"--rerank", "--reranking"}:
            return "rerank"
        return "embedding" if words & {"--embedding", "--embeddings"} else "completion"

    def idle_seconds(self) -> float | None:
        """Its own sleep would drop its slots unsaved."""
        return self.model.idle_unload or self._line.sleep_seconds

    def traits(self) -> dict[str, Any]:
        return {
            "slot_file_budget": self._disk,
            "has_one_pool": self._line.has_one_pool,
            "home": f"{socket.gethostname()}:{self._slot_folder()}",
        }

    def _words(self, port: str, folder: str) -> list[str]:
        typed = (word.replace("${PORT}", port) for word in self._line.words)
        return [*typed, "--host", "127.0.0.1", "--port", port, "--slot-save-path", folder]

    def _slot_folder(self) -> Path:
        """The same at every start, unless another gateway with this cache folder has taken it."""
        parent = self.settings.cache_dir / SLOTS_FOLDER
        parent.mkdir(mode=0o700, exist_ok=True)
        numbers = count()
        while self._claim is None:
            lock = FileLock(parent / f"{digest(self.model.served_name)[:16]}-{next(numbers)}.lock")
            with suppress(Timeout):
                lock.acquire(blocking=False)
                self._claim = lock
        (folder := Path(self._claim.lock_file).with_suffix("")).mkdir(mode=0o700, exist_ok=True)
        return folder
