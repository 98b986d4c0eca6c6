"""What the writers of grammars share. Methods take and return expressions of their dialect."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from engine.models.templates import limits, schemas
from engine.protocol.errors import Json, RequestError

NOTHING = '""'
LONGEST_SHORT_TEXT = 256
MOST_ORDERED_MEMBERS = 200  # each lengthens a chain of rules, and llama.cpp refuses 256


class Writer(ABC):
    DEFINES: ClassVar[str]

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by body: llguidance has room for only 65,000 symbols
        self._count = 0
        self._size = 0

    @abstractmethod
    def text(self, text: str) -> str:
        """Exactly this text."""

    @abstractmethod
    def marker(self, marker: str) -> str:
        """A format's own text, which may have special tokens."""

    @abstractmethod
    def regex(self, pattern: str) -> str:
        """One of our own patterns, and not a client's."""

    @abstractmethod
    def text_until(
        self, marker: str, schema: Json | None = None, sequels: Sequence[str] = ()
    ) -> str:
        """Any text that `schema` allows, and then `marker`.

        With `sequels`, the text may hold the marker too, wherever none of them follows it.
        """

    @abstractmethod
    def json(self, schema: Json, root: Json | None = None) -> str:
        """`root` is given for a tool's arguments, whose schema is never a reason to refuse."""

    def declare(self) -> str:
        """A name for a rule that is defined later, so that rules can be recursive."""
        self._count += 1
        return f"rule{self._count}"

    def define(self, name: str, body: str) -> str:
        self._size += len(body)
        if self._size > limits.MAX_GRAMMAR_CHARS:
            raise too_large()
        self._lines.append(f"{name}{self.DEFINES}{body}")
        return name

    def rule(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.define(self.declare(), body)
        return self._names[body]

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def repeat(self, item: str, fewest: int, most: int | None) -> str:
        return f"({item}){{{fewest},{'' if most is None else most}}}"

    def series(self, item: str, separator: str, fewest: int, most: int | None) -> str:
        if most == 0:
            return NOTHING
        more = self.repeat(f"{separator} {item}", max(fewest - 1, 0), most and most - 1)
        series = item if most == 1 else f"{item} {more}"
        return series if fewest else f"({series})?"

    def members(self, schema: Json, member: Callable[[str, Any], str], separator: str = "") -> str:
        """An object's required members in order, and then its others in any order."""
        listed = [(self.rule(member(k, v)), needed) for k, v, needed in schemas.members(schema)]
        required = f" {separator} ".join(rule for rule, needed in listed if needed)
        if not (optional := [rule for rule, needed in listed if not needed]):
            return required
        one = self.either(optional)
        more = self.repeat(f"{separator} {one}", 0, len(optional))
        if required:
            return f"{required} {more}"
        return f"({one} {more})?" if separator else more

    def scalar(self, value: Any) -> str:
        """A constant that is not a string. Some templates spell it as Python does."""
        spelled = self.text(json.dumps(value, ensure_ascii=False))
        if value is None or isinstance(value, bool):
            return f"({spelled} | {self.text(str(value))})"
        return spelled


class ValueRules(ABC):
    """Translates a JSON Schema, for a syntax with JSON's brackets and commas."""

    space = ""
    """What may stand beside a bracket, and after a comma or a colon."""

    def __init__(self, writer: Writer, root: Json) -> None:
        self._writer = writer
        self.root = root
        self._names: dict[str, str] = {}
        self._undefined: list[tuple[str, Any]] = []

    def rule(self, options: list[Json]) -> str:
        """For any of these plain schemas."""
        start = self._writer.either(map(self._plain_value, options))
        while self._undefined:
            name, schema = self._undefined.pop()
            options = schemas.alternatives(schema, self.root)
            self._writer.define(name, " | ".join(dict.fromkeys(map(self._plain_value, options))))
        return start

    @abstractmethod
    def _simple_value(self, schema: Json) -> str:
        """For one that is no list and no object, or is a constant."""

    @abstractmethod
    def _key(self, name: str | None) -> str:
        """None stands for any."""

    def _members(self, schema: Json) -> list[tuple[str, Any, bool]]:
        return schemas.members(schema)

    def _value(self, schema: Any) -> str:
        if (key := repr(schema)) not in self._names:
            self._names[key] = self._writer.declare()
            self._undefined.append((self._names[key], schema))
        return self._names[key]

    def _plain_value(self, schema: Json) -> str:
        match schema["type"]:
            case "array" if not schemas.constants(schema):
                return f'"[" {self.space} {self._items(schema)} {self.space} "]"'
            case "object" if not schemas.constants(schema):
                return f'"{{" {self.space} {self._entries(schema)} {self.space} "}}"'
        return self._simple_value(schema)

    def _items(self, schema: Json) -> str:
        comma, rest = f'"," {self.space}', schema.get("items")
        fewest, most = schemas.bounds(schema, "Items")
        if firsts := schemas.keyword(schema, "prefixItems", list) or schemas.keyword(
            schema, "items", list
        ):
            others = f" ({comma} {self._value(rest)})*" if isinstance(rest, dict) else ""
            return f" {comma} ".join(map(self._value, firsts)) + others
        return self._writer.series(self._value(rest), comma, fewest, most)

    def _entries(self, schema: Json) -> str:
        writer, comma, members = self._writer, f'"," {self.space}', self._members(schema)

        def entry(key: str | None, declared: Any) -> str:
            return f'{self._key(key)} ":" {self.space} {self._value(declared)}'

        if len(members) > MOST_ORDERED_MEMBERS:
            return writer.members(schema, entry, comma)
        first = later = NOTHING  # the remaining members: at the start, and after another member
        if (others := schema.get("additionalProperties", not members)) is not False:
            other = writer.rule(entry(None, others))
            first, later = writer.series(other, comma, 0, None), f"({comma} {other})*"
        for key, declared, required in reversed(members):
            member = f"{entry(key, declared)} {later}"
            first = writer.rule(member if required else f"{member} | {first}")
            later = writer.rule(f"{comma} {member}" + ("" if required else f" | {later}"))
        return first


def may_hold_marker(longest: int | None) -> bool:
    """A long text is better past its bound than cut at a closing tag that is part of it."""
    return longest is None or longest > LONGEST_SHORT_TEXT


def too_large() -> RequestError:
    return RequestError(
        f"The schemas make a grammar of more than {limits.MAX_GRAMMAR_CHARS} characters.",
        code="invalid_schema",
    )
