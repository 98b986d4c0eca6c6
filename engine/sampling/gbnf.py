"""The worker's side of the process that follows GBNF grammars."""

import itertools
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections import deque
from pathlib import Path

from engine.llama import gbnf_process
from engine.llama.gbnf_process import Forbidden
from engine.protocol.errors import RequestError


class GrammarProcess:
    """Started by the first grammar. After it dies, the next one catches up with every reply."""

    def __init__(self, model: Path) -> None:
        self._command = [sys.executable, "-P", "-m", gbnf_process.__name__, str(model)]
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._keys = itertools.count()
        self._told: dict[int, int] = {}
        """How many of each reply's tokens the process knows."""
        self._ended: deque[int] = deque()

    def enrol(self, grammar: "Grammar") -> int:
        key = next(self._keys)
        weakref.finalize(grammar, self._ended.append, key)
        return key

    def ask(self, grammar: "Grammar", token: int | None) -> Forbidden:
        with self._lock:
            process = self._running()
            ended = [self._ended.popleft() for _ in range(len(self._ended))]
            for key in ended:
                self._told.pop(key, None)
            told = self._told.get(grammar.key)
            source = grammar.source if told is None else ""
            self._told[grammar.key] = len(grammar.accepted)
            assert process.stdin and process.stdout
            try:
                question = (grammar.key, source, grammar.accepted[told:], token, ended)
                pickle.dump(question, process.stdin)
                process.stdin.flush()
                answer: Forbidden | str = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                process.wait()
                answer = "grammar: too ambiguous for llama.cpp to follow in time"
        if isinstance(answer, str):
            raise RequestError(answer, param="grammar")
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
        return self._process


class Grammar:
    """One reply's place in a grammar."""

    def __init__(self, process: GrammarProcess, source: str) -> None:
        self.source = source
        self.accepted: list[int] = []
        self.key = process.enrol(self)
        self._process = process

    def check(self) -> None:
        """Raises RequestError if the grammar does not compile."""
        self._process.ask(self, None)

    def forbidden_with(self, token: int) -> Forbidden:
        return self._process.ask(self, token)
