"""Arguments as raw text between tags: `<arg_key>city</arg_key><arg_value>Oslo</arg_value>`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson

from engine.models.templates import schemas
from engine.models.templates.arguments.values import Around, guessed, quoted, read_raw, stream_text
from engine.models.templates.grammars import Writer
from engine.models.templates.scanner import (
    SPACE,
    MalformedError,
    Reading,
    Scanner,
    Sink,
    ignore,
    words,
)
from engine.protocol.errors import Json

ATTRIBUTE = re.compile(r'[\w"= ]+')
BLANK_LINE = r'"\n"?'  # DeepSeek leaves one where there are no arguments


@dataclass(frozen=True)
class TaggedArguments:
    before_key: str
    before_value: Mapping[str, str]
    """For each JSON type. Where they are all the same, the schema says which a value has."""
    closer: str
    verbatim: tuple[str, str] = ("", "")
    """What a template puts around text that has markup in it."""

    @property
    def _padding(self) -> str:
        """On both sides of a value, and not part of it."""
        return self.closer.removesuffix(self.closer.lstrip())

    def markers(self) -> list[str]:
        return [self.before_key, *self.before_value.values(), self.closer]

    def read(self, scanner: Scanner, write: Sink, schema: Json, around: Around) -> Reading[None]:
        lead, objects = "{", schemas.objects(schema)
        while (yield from scanner.follows(self.before_key)):
            yield from scanner.expect(self.before_key)
            key, types = yield from self._open_value(scanner)
            write(f"{lead}{quoted(key)}: ")
            types = types or {one["type"] for one in schemas.declared(key, objects, schema)}
            value: list[str] = []
            sink = partial(_write_and_keep, write, value)
            if not (yield from self._read_value(scanner, sink, types, around)):
                return
            if len(objects) > 1:  # it may be a union's tag, which decides the others' types
                objects = schemas.narrowed(objects, key, orjson.loads("".join(value)), schema)
            lead = ", "
        yield from scanner.span(SPACE)
        if lead == "{":
            if not (yield from scanner.follows("".join(words(around.closing)[:1]))):
                raise MalformedError
            write("{}")
        elif not (yield from self._is_cut_short(scanner)):
            write("}")

    def _is_cut_short(self, scanner: Scanner) -> Reading[bool]:
        """Whether the reply ends where another argument may have been about to begin."""
        start = self.before_key.strip()
        return start.startswith((yield from scanner.peek(len(start))))

    def _open_value(self, scanner: Scanner) -> Reading[tuple[str, set[str]]]:
        """Read up to the value. Returns its key, and its types if the tags say them."""
        opening = self.before_value["string"].strip()
        key, _ = yield from scanner.collect(('"' if opening[0] == '"' else words(opening)[0],))
        is_typed = len({*self.before_value.values()}) > 1
        if is_typed and not (yield from scanner.follows(opening)):
            yield from scanner.span(ATTRIBUTE)
            yield from scanner.expect(opening.rpartition('"')[2])
            return key.strip(), self.before_value.keys() - {"string"}
        yield from scanner.expect(opening)
        return key.strip(), {"string"} if is_typed else set()

    def _read_value(
        self, scanner: Scanner, write: Sink, types: set[str], around: Around
    ) -> Reading[bool]:
        tag, (opens_verbatim, closes_verbatim) = self.closer.lstrip(), self.verbatim
        closers, is_padded = (self.closer, tag), bool(self._padding)
        if is_padded := is_padded and (yield from scanner.sees(self._padding)):
            scanner.take(len(self._padding))
        if opens_verbatim and (yield from scanner.sees(opens_verbatim)):
            scanner.take(len(opens_verbatim))
            closers, types = (closes_verbatim + self.closer, closes_verbatim + tag), {"string"}
        ends_here = partial(self._ends_value, scanner, around, is_padded)
        if types == {"string"}:
            return (yield from stream_text(scanner, write, closers, ends_here))
        pieces: list[str] = []
        is_closed = yield from read_raw(scanner, pieces.append, closers, ends_here)
        write(guessed("".join(pieces), types) if is_closed else "".join(pieces))
        return is_closed

    def _ends_value(
        self, scanner: Scanner, around: Around, is_padded: bool, closer: str
    ) -> Reading[bool]:
        """Whether the call goes on after this closer, which could otherwise be the value's text."""
        if (yield from scanner.follows(self.before_key)):
            return closer == self.closer or not is_padded
        yield from scanner.span(SPACE)
        if (yield from self._is_cut_short(scanner)):
            return True
        closings = words(around.closing)
        for closing in {*closings[:1], *closings[-1:]}:
            if (yield from scanner.sees(closing)):
                return (yield from self._is_last_closer(scanner, around))
        return False

    def _is_last_closer(self, scanner: Scanner, around: Around) -> Reading[bool]:
        """The call seems to end here. It does, unless a later closer belongs to no other call."""
        yield from scanner.accept(around.closing)
        tag, prose = self.closer.strip(), list[str]()
        found = yield from scanner.until((tag, *words(around.opening)[:1]), prose.append)
        if found not in ("", tag):
            return (yield from scanner.until((tag, self.before_key.strip()), ignore)) != tag
        return not found and not (scanner.is_cut_short and "".join(prose).strip())

    def rule(self, writer: Writer, schema: Json, around: Around) -> str:
        def argument(key: str, declared: Any) -> str:
            return writer.either(
                f"{writer.marker(self.before_key + key + self.before_value[option['type']])} "
                + self._value_rule(writer, option, schema, around)
                for option in schemas.alternatives(declared, schema)
            )

        options = (writer.members(one, argument) or BLANK_LINE for one in schemas.objects(schema))
        return writer.either(options)

    def _value_rule(self, writer: Writer, option: Json, root: Json, around: Around) -> str:
        is_text = option["type"] == "string"
        if constants := schemas.constants(option):
            spelled = writer.either(map(writer.text if is_text else writer.scalar, constants))
            return f"{spelled} {writer.marker(self.closer)}"
        if not is_text:
            return f"{writer.json(option, root)} {writer.marker(self.closer)}"
        closings = words(around.closing)
        sequels = [self.before_key.strip(), *closings[:1], *closings[-1:]]
        return writer.text_until(self.closer, option, sequels)


def _write_and_keep(write: Sink, kept: list[str], text: str) -> None:
    write(text)
    kept.append(text)
