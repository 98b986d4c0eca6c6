"""Arguments as Gemma 4 writes them: JSON with bare keys, and a token in place of each quote."""

from dataclasses import dataclass
from typing import Any

from engine.models.templates import schemas
from engine.models.templates.arguments.values import Around, guessed, quoted, stream_text
from engine.models.templates.grammars import ValueRules, Writer
from engine.models.templates.scanner import SPACE, Reading, Scanner, Sink, words
from engine.protocol.errors import Json


@dataclass(frozen=True)
class BracedArguments:
    quote: str

    def markers(self) -> list[str]:
        return [self.quote]

    def read(self, scanner: Scanner, write: Sink, schema: Json, around: Around) -> Reading[None]:
        def ends_here(_: str) -> Reading[bool]:
            yield from scanner.span(SPACE)
            return (yield from scanner.peek(1)) in ",:}]"

        closing = "".join(words(around.closing)[:1]) or self.quote
        yield from scanner.expect("{")
        write("{")
        brackets, marker = ["{"], "{"
        while brackets:
            at_key = brackets[-1] == "{" and marker in ("{", ",")
            stops = (":", "}") if at_key else (",", "{", "}", "[", "]")
            bare, marker = yield from scanner.collect((*stops, self.quote, closing))
            if marker in ("", closing) and marker != self.quote:
                write(bare)
                return
            if bare := bare.strip():
                write(quoted(bare) if at_key else guessed(bare))
            scanner.take(len(marker))
            if marker == self.quote:
                yield from stream_text(scanner, write, (self.quote,), ends_here)
                marker = "," if at_key else marker  # a key may be quoted too
                continue
            write(f"{marker} " if marker in ":," else marker)
            if marker in "{[":
                brackets.append(marker)
            elif marker in "}]":
                brackets.pop()

    def rule(self, writer: Writer, schema: Json, around: Around) -> str:
        return _Rules(writer, self.quote, schema).rule(schemas.objects(schema))


class _Rules(ValueRules):
    def __init__(self, writer: Writer, quote: str, root: Json) -> None:
        super().__init__(writer, root)
        self._quote = quote

    def _simple_value(self, schema: Json) -> str:
        writer, quote = self._writer, self._writer.marker(self._quote)
        constants = schemas.constants(schema)
        match schema["type"]:
            case "string" if constants:
                return f"{quote} {writer.either(map(writer.text, constants))} {quote}"
            case "string":
                return f"{quote} {writer.text_until(self._quote, schema)}"
            case "array" | "object":  # whose constants are spelled in JSON, and not in this syntax
                return self._plain_value({"type": schema["type"]})
            case _ if constants:
                return writer.either(map(writer.scalar, constants))
        return writer.json(schema, self.root)

    def _key(self, name: str | None) -> str:
        return self._writer.regex(r"[\w.-]{1,64}") if name is None else self._writer.text(name)

    def _members(self, schema: Json) -> list[tuple[str, Any, bool]]:
        """The keys come in alphabetical order, as the template writes them."""
        return sorted(schemas.members(schema), key=lambda member: member[0].lower())
