"""Compiles what holds a reply to its schemas. Agents send the same tools with every turn."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress

import orjson
from cachetools import LRUCache
from xxhash import xxh3_128_digest

from engine.chat import Constraint, Constraints, Turn
from engine.chat.grammar import call_grammar
from engine.chat.watching import CallWatch, ThoughtWatch
from engine.llama.vocabulary import Vocabulary
from engine.models.templates.formats import ToolFormat
from engine.protocol.errors import RequestError
from engine.sampling.reply import Structure

REMEMBERED_BYTES = 64 * 2**20
BYTES_PER_GRAMMAR_CHAR = 160  # once compiled, where it is all optional properties
SMALLEST_BYTES = 2**18


class Structures:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.constraints = Constraints(
            lambda: [vocabulary.piece(token) for token in range(vocabulary.size)],
            vocabulary.control_tokens,
            sorted(vocabulary.end_tokens),
            lambda data: vocabulary.tokenize(
                data.decode(errors="ignore"), parse_special=False
            ).tolist(),
        )
        self._compiled = LRUCache[bytes, tuple[Constraint | None, int]](
            REMEMBERED_BYTES, lambda compiled: max(SMALLEST_BYTES, compiled[1])
        )
        self._lock = threading.Lock()

    def for_turn(self, turn: Turn, scope: str, *, watches_calls: bool) -> Callable[[], Structure]:
        """Makes a structure for each of the turn's replies."""
        shape, spec = turn.shape, turn.shape.calls
        call = self._call(turn, spec, scope) if spec and watches_calls else None

        def structure() -> Structure:
            thought = ThoughtWatch(shape, shape.thinking) if shape.thinking else None
            if not (call and spec):
                return Structure(turn.visible, thought)
            calls = CallWatch(shape, spec, call, lambda text: self._tokens(text, turn))
            return Structure(turn.visible, thought, calls)

        return structure

    def _call(self, turn: Turn, spec: ToolFormat, scope: str) -> Constraint | None:
        # The scope is in the key, since how fast tools compile must not reveal who else has them.
        key = xxh3_128_digest(orjson.dumps([scope, turn.shape.tools, sorted(turn.tokens)]))
        with self._lock:
            if known := self._compiled.get(key):
                return known[0]
        compiled: tuple[Constraint | None, int] = (None, 0)
        with suppress(RequestError):  # too large: the calls are then parsed, but not constrained
            grammar = call_grammar(turn.shape, spec, turn.tokens)
            compiled = (self.constraints.compile(grammar), BYTES_PER_GRAMMAR_CHAR * len(grammar))
        with self._lock, suppress(ValueError):  # larger than the whole cache
            self._compiled[key] = compiled
        return compiled[0]

    def _tokens(self, text: str, turn: Turn) -> list[int]:
        longest_first = sorted(turn.tokens, key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})", text)
        return [
            token
            for piece in filter(None, pieces)
            for token in (
                [turn.tokens[piece]] if piece in turn.tokens else self.constraints.tokens_of(piece)
            )
        ]
