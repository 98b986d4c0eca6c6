"""Reads a reply's tool calls, by following their format's description."""

import re
from collections.abc import Mapping

from engine.chat.arguments.plain_json import read_string
from engine.chat.deltas import Deltas
from engine.chat.formats import ToolFormat, steps
from engine.chat.request import TOOL_NAME
from engine.chat.scanner import SPACE, MalformedError, Reading, Scanner, words
from engine.protocol.errors import Json

CALL_ID = re.compile(r"[\w-]+")


def read_calls(
    scanner: Scanner, deltas: Deltas, spec: ToolFormat, tools: Mapping[str, Json]
) -> Reading[None]:
    """Read the calls that begin here. Text that turns out not to be one becomes content."""
    scanner.settle()
    try:
        yield from scanner.expect(spec.begin)
        while True:
            yield from _Call(scanner, deltas, spec, tools).read()
            ended = bool(spec.end) and (yield from scanner.accept(spec.end))
            if not ended:
                yield from scanner.accept(spec.between)
            yield from scanner.span(SPACE)
            scanner.settle()
            if ended or not (yield from scanner.sees(spec.call_opening)):
                return
    except MalformedError:
        deltas.content(scanner.settle())


class _Call:
    """One call. The client hears of it when its arguments begin, and from then on it stands."""

    def __init__(
        self, scanner: Scanner, deltas: Deltas, spec: ToolFormat, tools: Mapping[str, Json]
    ) -> None:
        self._scanner = scanner
        self._deltas = deltas
        self._spec = spec
        self._tools = tools
        self._name = ""
        self._announced = False

    def read(self) -> Reading[None]:
        scanner, shortcut = self._scanner, self._spec.shortcut
        opening, *rest, closing = steps(self._spec.call)
        if shortcut and (yield from scanner.sees(shortcut)):
            opening = opening[opening.index(shortcut) :]
        for step in [opening, *rest]:
            match step:
                case "$name":
                    yield from scanner.span(SPACE)
                    self._name = yield from scanner.span(TOOL_NAME)
                case "$id":
                    yield from scanner.span(CALL_ID)
                case "$arguments":
                    schema, following = self._tools.get(self._name, {}), words(closing)[:1]
                    yield from self._spec.arguments.read(
                        scanner, self._write, schema, "".join(following)
                    )
                case "$object":
                    yield from self._read_object()
                case literal:
                    yield from scanner.expect(literal)
        yield from scanner.accept(closing)

    def _read_object(self) -> Reading[None]:
        """Models put the members in any order. Arguments that come before the name must wait."""
        scanner = self._scanner
        waiting: list[str] = []
        yield from scanner.expect("{")
        while True:
            key = yield from read_string(scanner)
            yield from scanner.expect(":")
            yield from scanner.span(SPACE)
            if key == "name" and not self._name:
                self._name = yield from read_string(scanner)
            elif key in ("arguments", "parameters") and not (waiting or self._announced):
                write = self._write if self._name else waiting.append
                if (yield from scanner.sees('"')):  # quoted, as on OpenAI's wire
                    write((yield from read_string(scanner)))
                else:
                    yield from self._spec.arguments.read(scanner, write, {}, "")
            elif key in ("id", "type"):
                yield from read_string(scanner)
            else:
                raise MalformedError
            if not (yield from scanner.accept(",")):
                break
        closed = yield from scanner.accept("}")
        if not self._announced:
            if not (waiting or (closed and self._spec.triggers)):
                raise MalformedError
            self._write("".join(waiting) or "{}")

    def _write(self, fragment: str) -> None:
        if not self._announced:
            # After a marker, an unknown tool is the model's mistake, for the client to answer.
            # With no marker, it is an answer that happens to be JSON.
            plausible = self._spec.triggers and TOOL_NAME.fullmatch(self._name)
            if not (plausible or self._name in self._tools):
                raise MalformedError
            self._deltas.open_call(self._name)
            self._announced = True
        self._deltas.arguments(fragment)
        self._scanner.settle()
