"""Arguments as in a Python call: `city="Oslo", days=2`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.models.templates import schemas
from engine.models.templates.arguments.values import Around, guessed, quoted
from engine.models.templates.grammars import Writer
from engine.models.templates.scanner import SPACE, MalformedError, Reading, Scanner, Sink
from engine.protocol.errors import Json

KEY = re.compile(r"[^\s=,()'\"]+")
ESCAPES = {
    "n": "\n",
    "t": "\t",
    "r": "\r",
    "\\": "\\",
    "'": "'",
    '"': '"',
    "/": "/",
    "b": "\b",
    "f": "\f",
}
BRACKETS = {"[": 1, "{": 1, "(": 1, "]": -1, "}": -1, ")": -1}
SINGLE_QUOTED = r"'([^'\\]|\\[ntr'\"\\])*'"
PLAIN_STRING_KEYWORDS = {"type", "description", "title", "default"}


@dataclass(frozen=True)
class PythonArguments:
    quote: str

    def markers(self) -> list[str]:
        return []

    def escaped(self, arguments: Any) -> Any:
        """The template only puts quotes around a text, where the model writes a literal."""
        if not isinstance(arguments, Mapping):
            return arguments
        table = str.maketrans({"\\": "\\\\", "\n": "\\n", self.quote: f"\\{self.quote}"})
        return {k: v.translate(table) if isinstance(v, str) else v for k, v in arguments.items()}

    def read(self, scanner: Scanner, write: Sink, schema: Json, around: Around) -> Reading[None]:
        lead = "{"
        while not (yield from scanner.follows(")")):
            yield from scanner.span(SPACE)
            key = yield from scanner.span(KEY)
            if not (key and (yield from scanner.accept("="))):
                if lead == "{":
                    raise MalformedError
                return
            write(f"{lead}{quoted(key)}: ")
            yield from scanner.span(SPACE)
            if (quote := (yield from scanner.peek(1))) in ("'", '"'):
                yield from _stream_string(scanner, write, quote)
            else:
                text, is_closed = yield from _literal(scanner)
                write(guessed(text) if is_closed else text)
            yield from scanner.accept(",")
            lead = ", "
        write("{}" if lead == "{" else "}")

    def rule(self, writer: Writer, schema: Json, around: Around) -> str:
        def argument(key: str, declared: Any) -> str:
            options = schemas.alternatives(declared, schema)
            return f"{writer.text(key + '=')} {writer.either(value(one) for one in options)}"

        def value(option: Json) -> str:
            if option["type"] != "string" and (constants := schemas.constants(option)):
                return writer.either(map(writer.scalar, constants))
            is_free = option["type"] == "string" and option.keys() <= PLAIN_STRING_KEYWORDS
            texts = [one for one in schemas.constants(option) if repr(one) == f"'{one}'"]
            spellings = [writer.text(repr(text)) for text in texts]
            spellings += [writer.regex(SINGLE_QUOTED)] * is_free
            return " | ".join([writer.json(option, schema), *spellings])

        objects = schemas.objects(schema)
        return writer.either(writer.members(one, argument, '", "') or '""' for one in objects)


def _stream_string(scanner: Scanner, write: Sink, quote: str) -> Reading[None]:
    def sink(text: str) -> None:
        write(quoted(text)[1:-1])

    def ends_here() -> Reading[bool]:
        """Models do not always escape a quote."""
        if (yield from scanner.accept(",")):
            yield from scanner.span(SPACE)
            if (yield from scanner.span(KEY)):
                return (yield from scanner.accept("="))
        if not (yield from scanner.accept(")")):
            return False
        yield from scanner.span(SPACE)
        return (yield from scanner.peek(1)) in ",]"

    scanner.take(1)
    write('"')
    while marker := (yield from scanner.until((quote, "\\"), sink)):
        scanner.take(1)
        if marker == quote:
            if (yield from scanner.look_ahead(ends_here())):
                write('"')
                return
            sink(quote)
        elif (letter := (yield from scanner.peek(1))) in ESCAPES:
            sink(ESCAPES[scanner.take(1)])
        elif letter == "u" and re.fullmatch(r"u[0-9a-fA-F]{4}", (yield from scanner.peek(5))):
            write("\\" + scanner.take(5))
        else:
            sink(marker)


def _literal(scanner: Scanner) -> Reading[tuple[str, bool]]:
    """The text of a value that is not a string, and whether it was complete."""
    pieces: list[str] = []
    depth = 0
    while marker := (yield from scanner.until((*BRACKETS, ",", "'", '"'), pieces.append)):
        if not depth and marker in ",)":
            return "".join(pieces), True
        pieces.append(scanner.take(1))
        depth += BRACKETS.get(marker, 0)
        if marker in "'\"":
            while (yield from scanner.until((marker, "\\"), pieces.append)) == "\\":
                pieces.append(scanner.take(len((yield from scanner.peek(2)))))
            pieces.append(scanner.take(1))
    return "".join(pieces), False
