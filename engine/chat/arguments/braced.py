"""Arguments as Gemma 4 writes them: JSON with bare keys, and a token in place of each quote."""

from dataclasses import dataclass
from typing import Any

from engine.chat import schemas
from engine.chat.arguments.values import Around, guessed, quoted, stream_text
from engine.chat.lark import Lark
from engine.chat.scanner import SPACE, Reading, Scanner, Sink, words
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

    def rule(self, lark: Lark, schema: Json, around: Around) -> str:
        return _Rules(lark, self.quote, schema).arguments()


class _Rules:
    """Translates a JSON Schema, which llguidance can only do for JSON itself."""

    def __init__(self, lark: Lark, quote: str, root: Json) -> None:
        self._lark = lark
        self._quote = quote
        self._root = root
        self._names: dict[int, str] = {}  # by the identity of a part of `root`
        self._undefined: list[tuple[str, Any]] = []
        self._named: list[Any] = []  # kept, so that no other part gets the identity of one

    def arguments(self) -> str:
        start = self._lark.either(map(self._listed_object, schemas.objects(self._root)))
        while self._undefined:
            name, schema = self._undefined.pop()
            options = schemas.alternatives(schema, self._root)
            self._lark.define(name, " | ".join(map(self._plain_value, options)))
        return start

    def _value(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = self._lark.declare()
            self._named.append(schema)
            self._undefined.append((self._names[id(schema)], schema))
        return self._names[id(schema)]

    def _plain_value(self, schema: Json) -> str:
        lark, quote = self._lark, self._lark.marker(self._quote)
        constants = schemas.constants(schema)
        match schema["type"]:
            case "string" if constants:
                return f"{quote} {lark.either(map(lark.text, constants))} {quote}"
            case "string":
                return f"{quote} {lark.text_until(self._quote, schema)}"
            case "array":
                item = self._value(schema.get("items"))
                fewest, most = (schemas.count(schema, name) for name in ("minItems", "maxItems"))
                return f'"[" {_series(item, fewest or 0, most)} "]"'
            case "object" if schemas.members(schema):
                return self._listed_object(schema)
            case "object":
                value = self._value(schema.get("additionalProperties"))
                member = lark.rule(rf'/[\w.-]{{1,64}}/ ":" {value}')
                return f'"{{" {_series(member, 0, None)} "}}"'
        return (
            lark.either(map(lark.scalar, constants)) if constants else lark.json(schema, self._root)
        )

    def _listed_object(self, schema: Json) -> str:
        """The keys come in alphabetical order, as the template writes them."""
        first = later = '""'  # the remaining members: at the start, and after another member
        members = sorted(schemas.members(schema), key=lambda member: member[0].lower())
        for key, declared, required in reversed(members):
            member = f"{self._lark.text(key + ':')} {self._value(declared)} {later}"
            first = self._lark.rule(member if required else f"{member} | {first}")
            later = self._lark.rule(f'"," {member}' if required else f'"," {member} | {later}')
        return f'"{{" {first} "}}"'


def _series(item: str, fewest: int, most: int | None) -> str:
    if most == 0:
        return '""'
    more = f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
    series = item if most == 1 else f"{item} {more}"
    return series if fewest else f"({series})?"
