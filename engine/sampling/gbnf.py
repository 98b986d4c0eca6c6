"""The worker's side of the processes that follow GBNF grammars."""

import itertools
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from pathlib import Path

from engine.llama import gbnf_process
from engine.llama.gbnf_process import Forbidden
from engine.protocol.errors import RequestError

MOST_PROCESSES = 8
PATIENCE_SECONDS = 0.01  # with a busy process, before a grammar moves to another
SPARE_SECONDS = 60  # for which a further process is kept without work


class GrammarProcess:
    """Started by the first grammar. After it dies, the next one catches up with every reply."""

    def __init__(self, model: Path) -> None:
        self.lock = threading.Lock()
        """Held by whoever calls a method."""
        self.is_starting = False
        self.last_asked = 0.0
        self._command = [sys.executable, "-P", "-m", gbnf_process.__name__, str(model)]
        self._process: subprocess.Popen[bytes] | None = None
        self._told: dict[int, int] = {}
        """How many of each reply's tokens the process knows."""
        self._ended: deque[int] = deque()

    def ask(self, grammar: "Grammar", token: int | None) -> Forbidden:
        try:
            answer = self._exchange(self._running(), grammar, token)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.stop()
            answer = "grammar: too ambiguous for llama.cpp to follow in time"
        self.last_asked = time.monotonic()
        if isinstance(answer, str):
            raise RequestError(answer, param="grammar")
        return answer

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process, self.is_starting = None, False

    def _exchange(
        self, process: subprocess.Popen[bytes], grammar: "Grammar", token: int | None
    ) -> Forbidden | str:
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        for key in ended:
            self._told.pop(key, None)
        if (told := self._told.get(grammar.key)) is None:
            weakref.finalize(grammar, self._ended.append, grammar.key)
        source = grammar.source if told is None else ""
        self._told[grammar.key] = len(grammar.accepted)
        assert process.stdin and process.stdout
        pickle.dump((grammar.key, source, grammar.accepted[told:], token, ended), process.stdin)
        process.stdin.flush()
        answer: Forbidden | str = pickle.load(process.stdout)
        return answer

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._told.clear()
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # llama.cpp's last words can quote a client's text
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            )
            assert self._process.stdout
            self.is_starting = True
            pickle.load(self._process.stdout)
            self.is_starting = False
        return self._process


class GrammarProcesses:
    """One process serves every grammar, until a slow grammar drives the others to the next."""

    def __init__(self, model: Path) -> None:
        self._processes = [GrammarProcess(model) for _ in range(MOST_PROCESSES)]
        self._next_tidying = 0.0

    def ask(self, grammar: "Grammar", token: int | None) -> Forbidden:
        while not (process := self._processes[grammar.place]).lock.acquire(True, PATIENCE_SECONDS):
            if not process.is_starting:  # the next one would have to start too
                grammar.place = (grammar.place + 1) % MOST_PROCESSES
        try:
            return process.ask(grammar, token)
        finally:
            process.lock.release()
            self._stop_spares()

    def _stop_spares(self) -> None:
        if (now := time.monotonic()) < self._next_tidying:
            return
        self._next_tidying = now + SPARE_SECONDS
        for process in self._processes[1:]:
            if now - process.last_asked > SPARE_SECONDS and process.lock.acquire(False):
                process.stop()
                process.lock.release()


class Grammar:
    """One reply's place in a grammar."""

    _keys = itertools.count()

    def __init__(self, processes: GrammarProcesses, source: str) -> None:
        self.source = source
        self.accepted: list[int] = []
        self.key = next(self._keys)
        self.place = 0
        """The number of the process that follows it."""
        self._processes = processes

    def check(self) -> None:
        """Raises RequestError if the grammar does not compile."""
        self._processes.ask(self, None)

    def forbidden_with(self, token: int) -> Forbidden:
        return self._processes.ask(self, token)
