"""Reads a reply's tool calls, and writes their grammar, by following their format's description."""

import re
from collections.abc import Mapping

from engine.models.templates.arguments.plain_json import read_string
from engine.models.templates.arguments.values import Around
from engine.models.templates.deltas import Deltas
from engine.models.templates.formats import ToolFormat, steps
from engine.models.templates.grammars import Writer
from engine.models.templates.request import TOOL_NAME
from engine.models.templates.scanner import SPACE, MalformedError, Reading, Scanner, words
from engine.protocol.errors import Json

USUAL_MEMBERS = {
    "name": "name",
    "arguments": "arguments",
    "parameters": "arguments",
    "id": "id",
    "type": "id",
}
CALL_ID = re.compile(r"[\w.:-]+")
PLACEHOLDERS = {"$id": "[a-zA-Z0-9_-]{1,40}", "$index": "[0-9]{1,4}"}


def around_arguments(spec: ToolFormat) -> Around:
    before, _, after = spec.call.partition("$arguments")
    return Around(" ".join(steps(before)[::2]), steps(after)[0])


def call_rule(writer: Writer, spec: ToolFormat, tools: Mapping[str, Json], begun: str = "") -> str:
    """One call of any of the tools, less the start of its opening that is `begun`."""
    options, around = [], around_arguments(spec)
    parts = {name: writer.regex(pattern) for name, pattern in PLACEHOLDERS.items()}
    for name, schema in tools.items():
        parts["$name"] = writer.text(name)
        parts["$arguments"] = writer.rule(spec.arguments.rule(writer, schema, around))
        for spelling in spec.spellings:
            remaining = steps(spelling.removeprefix(begun))
            options.append(" ".join(parts.get(step) or writer.marker(step) for step in remaining))
    return writer.either(options)


def end_rule(writer: Writer, spec: ToolFormat) -> str:
    """The reply may stop before any of these markers, one of which ends the turn."""
    end = '"\\n"?'
    for marker in reversed(re.split(r"(?<=>)(?=<)|(?<=\s)(?=\S)", spec.end)):
        end = f"({writer.marker(marker)} {end})?"
    return end


def read_calls(
    scanner: Scanner, deltas: Deltas, spec: ToolFormat, tools: Mapping[str, Json], lead: str = ""
) -> Reading[None]:
    """Read the calls that begin here. Text that turns out not to be one becomes content."""
    scanner.settle()
    opening = "".join(words(steps(spec.call.replace("$object", "{"))[0])[:1])
    try:
        yield from scanner.expect(f"{lead} {spec.begin}")
        while True:
            yield from _Call(scanner, deltas, spec, tools).read()
            is_joined = bool(words(spec.between)) and (yield from scanner.follows(spec.between))
            yield from scanner.accept(spec.between if is_joined else "")
            is_next = bool(opening) and (yield from scanner.follows(opening))
            if not (is_joined or is_next):
                yield from scanner.accept(spec.end)
            yield from scanner.span(SPACE)
            scanner.settle()
            if not (is_joined or is_next):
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
        opening, *rest, closing = steps(self._spec.call.replace("$name:$index", "$name"))
        if shortcut and (yield from scanner.sees(shortcut)):
            opening = opening[opening.index(shortcut) :]
        for step in [opening, *rest]:
            match step:
                case "$name":
                    yield from scanner.span(SPACE)
                    self._name = yield from scanner.span(TOOL_NAME)
                    if "$name:$index" in self._spec.call:
                        self._name = re.sub(r":\d+$", "", self._name)
                case "$id" | "$index":
                    yield from scanner.span(CALL_ID)
                case "$arguments":
                    schema, around = self._tools.get(self._name, {}), around_arguments(self._spec)
                    yield from self._spec.arguments.read(scanner, self._write, schema, around)
                case "$object":
                    yield from self._read_object()
                case literal:
                    yield from scanner.expect(literal)
        yield from scanner.accept(closing)

    def _read_object(self) -> Reading[None]:
        """Models put the members in any order. Arguments that come before the name must wait."""
        scanner = self._scanner
        waiting: list[str] = []
        roles = USUAL_MEMBERS | dict(re.findall(r'"(\w+)"\s*:\s*"?\$(\w+)', self._spec.envelope))
        yield from scanner.expect("{")
        while True:
            key = yield from read_string(scanner)
            yield from scanner.expect(":")
            yield from scanner.span(SPACE)
            role = roles.get(key)
            if role == "name" and not self._announced:
                self._name = yield from read_string(scanner)
            elif role == "arguments" and not (waiting or self._announced):
                write = self._write if self._name else waiting.append
                if (yield from scanner.sees('"')):  # quoted, as on OpenAI's wire
                    write((yield from read_string(scanner)))
                else:
                    yield from self._spec.arguments.read(scanner, write, {}, Around())
            elif role in ("id", "index"):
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
