"""Arguments as nested elements, each tag after a prefix: `<days><item>1</item></days>`."""

from dataclasses import dataclass
from typing import Any

from engine.models.templates import limits, schemas
from engine.models.templates.arguments.values import Around, guessed, quoted, stream_text
from engine.models.templates.grammars import Writer
from engine.models.templates.scanner import MalformedError, Reading, Scanner, Sink
from engine.protocol.errors import Json

ITEM = "item"
DEEPEST_RULE = 6  # below that, a value of a recursive schema is left free


@dataclass(frozen=True)
class NestedArguments:
    prefix: str

    def markers(self) -> list[str]:
        return [self.prefix]

    def read(self, scanner: Scanner, write: Sink, schema: Json, around: Around) -> Reading[None]:
        if not (yield from scanner.follows(f"{self.prefix}<")):
            raise MalformedError
        yield from self._children(scanner, write, schemas.objects(schema), schema, 0)

    def _sees_child(self, scanner: Scanner) -> Reading[bool]:
        ahead = yield from scanner.peek(len(self.prefix) + 2)
        return ahead[:-1] == f"{self.prefix}<" and ahead[-1] != "/"

    def _children(
        self, scanner: Scanner, write: Sink, options: list[Json], root: Json, depth: int
    ) -> Reading[bool]:
        """The elements that come next, as a list or an object. Returns whether they ended."""
        types = {option["type"] for option in options}
        is_items = yield from scanner.sees(f"{self.prefix}<{ITEM}>")
        is_list = "array" in types and (is_items or "object" not in types)
        write("[" if is_list else "{")
        lead = ""
        while (yield from self._sees_child(scanner)):
            scanner.take(len(self.prefix) + 1)
            key, _ = yield from scanner.collect((">",))
            yield from scanner.accept(">")
            write(lead if is_list else f"{lead}{quoted(key)}: ")
            items = [a for one in options for a in schemas.alternatives(one.get("items"), root)]
            declared = items if is_list else schemas.declared(key, options, root)
            if not (yield from self._value(scanner, write, key, declared, root, depth)):
                return False
            lead = ", "
        is_closed = yield from scanner.follows(f"{self.prefix}</")
        write(("]" if is_list else "}") * is_closed)
        return is_closed

    def _value(
        self, scanner: Scanner, write: Sink, key: str, options: list[Json], root: Json, depth: int
    ) -> Reading[bool]:
        def ends_here(_: str) -> Reading[bool]:
            return (yield from scanner.follows(f"{self.prefix}<"))

        closer, types = f"{self.prefix}</{key}>", {option["type"] for option in options}
        if types == {"string"}:
            return (yield from stream_text(scanner, write, (closer,), ends_here))
        is_empty = "string" not in types and (yield from scanner.sees(closer))
        is_nested = (is_empty and types & {"array", "object"}) or (
            yield from self._sees_child(scanner)
        )
        if is_nested and depth < limits.MAX_JSON_DEPTH:
            is_closed = yield from self._children(scanner, write, options, root, depth + 1)
            return is_closed and (yield from scanner.accept(closer))
        text, found = yield from scanner.collect((closer,))
        scanner.take(len(found))
        write(guessed(text, types) if found else text)
        return bool(found)

    def rule(self, writer: Writer, schema: Json, around: Around) -> str:
        rules: dict[tuple[str, str, int], str] = {}

        def element(key: str, declared: Any, depth: int = 0) -> str:
            if (name := (key, repr(declared), depth)) not in rules:
                closer, options = f"{self.prefix}</{key}>", schemas.alternatives(declared, schema)
                values = writer.either(value(option, closer, depth) for option in options)
                rules[name] = writer.rule(f"{writer.marker(f'{self.prefix}<{key}>')} {values}")
            return rules[name]

        def value(option: Json, closer: str, depth: int) -> str:
            kind, end = option["type"], writer.marker(closer)
            if constants := schemas.constants(option):
                spelled = map(writer.text if kind == "string" else writer.scalar, constants)
                return f"{writer.either(spelled)} {end}"
            if kind in ("integer", "number"):
                return f"{writer.json(option, schema)} {end}"
            if kind == "array" and "items" in option and depth < DEEPEST_RULE:
                fewest, most = schemas.bounds(option, "Items")
                item = element(ITEM, option["items"], depth + 1)
                return f"{writer.repeat(item, fewest, most or None)} {end}"
            if kind == "object" and schemas.members(option) and depth < DEEPEST_RULE:
                return f"{writer.members(option, lambda k, d: element(k, d, depth + 1))} {end}"
            return writer.text_until(closer, option)

        return writer.either(
            writer.members(one, element) or '""' for one in schemas.objects(schema)
        )
