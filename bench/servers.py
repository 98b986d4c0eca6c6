"""Starts real servers on loopback, for the benchmarks and the tests."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self
from unittest import mock

import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench import tools

START_SECONDS = 180
STOP_SECONDS = 60


def free_port() -> int:
    """It is left in TIME_WAIT, so for a minute the system gives it to nobody else."""
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


class Server:
    """A process that listens on `port`. Leaving the `with` block stops it."""

    def __init__(
        self, command: Sequence[object], port: int, is_ready: Callable[["Server"], bool]
    ) -> None:
        self.command = [str(word) for word in command]
        self.port = port
        self.url = self.tokenizer_url = f"http://127.0.0.1:{port}"
        self.keys: list[str] = []
        """For the conversations that a benchmark sends."""
        self._is_ready = is_ready
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()

    def start(self) -> None:
        environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("WARMSLOT_", "LLAMA_ARG_"))
        }
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=environment,
        )
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if self._is_ready(self):
                    return
            time.sleep(0.02)
        self.kill()
        raise RuntimeError(f"{self.command[0]} did not start:\n{self.output[-3000:]}")

    def stop(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    @property
    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children()

    @property
    def output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def get(self, path: str, key: str = "") -> str:
        request = urllib.request.Request(
            self.url + path, headers={"Authorization": f"Bearer {key}"}
        )
        with urllib.request.urlopen(request, timeout=30) as response:
            return str(response.read().decode())

    def metric(self, name: str, api_key: str = "", /, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics", api_key))
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextmanager
def patched(code: str) -> Iterator[None]:
    """Every Python process that is started meanwhile runs `code` first."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(code)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        with mock.patch.dict(os.environ, PYTHONPATH=path):
            yield


def is_healthy(server: Server) -> bool:
    return bool(server.get("/health"))


def is_listening(server: Server) -> bool:
    socket.create_connection(("127.0.0.1", server.port), timeout=1).close()
    return True


def warmslot(
    *flags: object, command: str = "serve", is_ready: Callable[[Server], bool] = is_healthy
) -> Server:
    port = free_port()
    return Server(
        [sys.executable, "-m", "gateway", command, "--port", port, *flags], port, is_ready
    )


def llama_server(model: Path, *flags: object, program: Path | None = None) -> Server:
    port = free_port()
    command = [program or tools.packaged_llama_server(), "-m", model, "--port", port, "--metrics"]
    return Server([*command, *flags], port, is_healthy)


def redis(*flags: object) -> Server:
    port = free_port()
    command = [tools.redis_server(), "--port", port, "--bind", "127.0.0.1", "--save", ""]
    server = Server([*command, *flags], port, is_listening)
    server.url = f"redis://127.0.0.1:{port}"
    return server
