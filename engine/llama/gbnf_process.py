"""Follows GBNF grammars for a worker, in a process that may die.

A few lines of GBNF can take llama.cpp exponential time and memory, and a call into it cannot be
interrupted. So a timer ends this process, and the worker starts another.
"""

import pickle
import signal
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine.llama.model import Model
from engine.llama.samplers import Gbnf
from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import RequestError

MAX_GRAMMAR_SECONDS = 2.0  # of processor time, to compile a grammar or to follow it by one token

Forbidden = NDArray[np.bool_] | None
"""A flag for every token, or None if the one that was asked about is allowed."""


class Follower:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._grammars: dict[int, Gbnf] = {}

    def follow(
        self, key: int, source: str, accepted: list[int], token: int | None, ended: list[int]
    ) -> Forbidden:
        """Catch up with a reply, and check its next token. `source` comes once for each key."""
        for old in ended:
            self._grammars.pop(old, None)
        if source:
            _restart_timer()
            self._grammars[key] = Gbnf(self._vocabulary, source)
        grammar = self._grammars[key]
        for earlier in accepted:
            _restart_timer()
            grammar.accept(earlier)
        _restart_timer()
        # Checking one token is far cheaper than checking them all.
        return None if token is None or grammar.allows(token) else grammar.forbidden()


def _restart_timer() -> None:
    signal.setitimer(signal.ITIMER_PROF, MAX_GRAMMAR_SECONDS)


def main() -> None:
    follower = Follower(Model(Path(sys.argv[1]), settings=None).vocabulary)
    with suppress(EOFError, BrokenPipeError):
        answer: Forbidden | str = None  # the first says that the process is ready
        while True:
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.flush()
            try:
                answer = follower.follow(*pickle.load(sys.stdin.buffer))
            except RequestError as error:
                answer = error.message


if __name__ == "__main__":
    main()
