"""Runs a model in the engine's worker processes."""

import asyncio
import os
import shutil
import signal
import tempfile
from asyncio.subprocess import Process
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from engine.models.names import local_path
from engine.protocol.errors import StartupError
from engine.protocol.settings import ModelSettings, WorkerSettings
from engine.protocol.survey import Survey
from gateway.backends.client import Client
from gateway.backends.local.launcher import Grant, Launcher, bytes_of, disk_budget
from gateway.backends.local.supervisor import Supervisor, kill, python
from gateway.config import loading
from gateway.config.settings import LocalModel, Settings

SAVE_SECONDS = 60  # for writing the cache to disk at shutdown
TIDY_SECONDS = 5  # for a download that is stopped
MOST_RAM_BY_DEFAULT = 8 * 2**30
SHARE_OF_FREE_RAM = 4
# Every swap waits for a worker's start.
QUICK_START = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # llama.cpp zeroes all of its pool
    "OPENBLAS_NUM_THREADS": "1",  # numpy would start one for each core
    "PYDANTIC_DISABLE_PLUGINS": "1",  # it would search every package
}
# aiohttp reads them all as it is imported, and a worker connects to nothing.
NO_AUTHORITIES = {"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": os.devnull}


class WorkerSupervisor(Supervisor):
    """Its worker listens on a socket in a private folder, unless it is given a key and a port."""

    settings: WorkerSettings
    _folder: Path | None = None
    _busy_models = 1

    async def stop(self) -> None:
        await super().stop()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def divide_cores(self, busy_models: int) -> None:
        stdin = self._process and self._process.stdin
        if stdin and self.state == "up" and busy_models != self._busy_models:
            self._busy_models = busy_models
            with suppress(RuntimeError):  # it has just died
                stdin.write(b"%d\n" % busy_models)

    def connect(self) -> Client:
        return Client("http://worker", unix_socket=self.settings.socket)

    async def _spawn(self) -> Process:
        if not self.settings.key:
            self._folder = self._folder or Path(tempfile.mkdtemp(prefix="warmslot-"))
            self.settings.socket = self._folder / self.name
        self._busy_models = 1
        self.stop_seconds = self.settings.drain_seconds + SAVE_SECONDS
        return await python("-m", "engine", env=QUICK_START | os.environ | NO_AUTHORITIES)

    async def _wait_until_ready(self, process: Process) -> None:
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


class WorkerLauncher(Launcher):
    supervisors: list[WorkerSupervisor]

    def __init__(self, model: LocalModel, settings: Settings, numbers: Iterator[int]) -> None:
        super().__init__(model, settings)
        names = (f"worker-{next(numbers)}" for _ in range(model.workers))
        self.supervisors = [*map(WorkerSupervisor, names)]
        self._source = model.source or ""
        self._path: Path | None = None
        self._template: str | None = None
        self._disk = 0

    def weight_bytes(self) -> int:
        return bytes_of(self._path or self._source)

    async def fetch(self, *, is_offline: bool = False) -> bool:
        model = self.model
        if model.ctx and model.kv_tokens and model.ctx > model.kv_tokens:
            raise StartupError(f"--ctx {model.ctx} does not fit in --kv-tokens {model.kv_tokens}.")
        if model.chat_template_file:
            self._template = loading.read_text(model.chat_template_file)
        self._disk = disk_budget(self.settings)
        if is_offline and not local_path(self._source):
            with suppress(StartupError):
                self._path = await fetch_model(self._source, self.settings.cache_dir, offline=True)
        else:
            self._path = await fetch_model(self._source, self.settings.cache_dir)
        return self._path is not None

    async def survey(self, grant: Grant) -> Survey:
        asked = self._worker_settings(grant, 0).model_dump_json()
        return Survey.model_validate_json(await ask_engine("engine.survey", stdin=asked))

    def configure(self, grant: Grant) -> None:
        for number, supervisor in enumerate(self.supervisors):
            supervisor.settings = self._worker_settings(grant, number)

    def _worker_settings(self, grant: Grant, number: int) -> WorkerSettings:
        assert self._path
        # Weights are mapped from their files, so workers share them and the system can page them.
        in_ram = min(self.weight_bytes(), grant.weights_in_ram or self.weight_bytes())
        spare, ram = max(grant.memory.ram // 4, grant.memory.ram - in_ram), self.settings.cache_ram
        if ram is None:
            ram = min(MOST_RAM_BY_DEFAULT, spare * grant.models // SHARE_OF_FREE_RAM)
        return WorkerSettings(
            **self.model.model_dump(include={*ModelSettings.model_fields, "workers"}),
            model=self._path,
            name=self.model.served_name,
            cache_dir=self.settings.cache_dir,
            number=number,
            gpu_budget=grant.memory.gpu or None,
            spare_memory=spare // self.model.workers,
            cache_ram=ram // (grant.models * self.model.workers),
            cache_disk=self._disk,
            chat_template=self._template,
        )


async def fetch_model(spec: str, cache_dir: Path, *, offline: bool = False) -> Path:
    variables = os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {})
    return local_path(spec) or Path(
        await ask_engine("engine.models", spec, str(cache_dir), env=variables)
    )


async def ask_engine(module: str, *arguments: str, stdin: str = "", **options: Any) -> str:
    """The output of one of the engine's commands. If it fails, its last line is the reason."""
    process = await python("-m", module, *arguments, **options)
    try:
        output = (await process.communicate(f"{stdin}\n".encode()))[0].decode().strip()
    finally:
        if process.returncode is None:
            kill(process, signal.SIGTERM)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), TIDY_SECONDS)
            kill(process)
    if process.returncode:
        reason = output.rpartition("\n")[2]
        raise StartupError(reason or f"{module} died with status {process.returncode}.")
    return output
