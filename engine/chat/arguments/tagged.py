"""Arguments as raw text between tags: `<arg_key>city</arg_key><arg_value>Oslo</arg_value>`."""

from dataclasses import dataclass
from typing import Any

from engine.chat import schemas
from engine.chat.arguments.values import guessed, quoted, stream_text
from engine.chat.lark import Lark
from engine.chat.scanner import SPACE, MalformedError, Reading, Scanner, Sink
from engine.protocol.errors import Json

BLANK_LINE = r'"\n"?'  # DeepSeek leaves one where there are no arguments


@dataclass(frozen=True, kw_only=True)
class TaggedArguments:
    before_key: str
    after_key: str
    before_value: str = ""
    # What stands for `before_value` when the value is not a string. Without it, the schema says.
    before_json: str = ""
    padding: str = ""  # on both sides of a value, and not part of it
    after_value: str
    after_argument: str = ""

    def spell(self, key: str, value: str) -> str:
        opened = self.before_key + key + self.after_key + self.before_value + self.padding
        return opened + value + self.padding + self.after_value + self.after_argument

    def markers(self) -> str:
        return self.spell("", "") + self.before_json

    def read(self, scanner: Scanner, write: Sink, schema: Json, closing: str) -> Reading[None]:
        lead = "{"
        while (yield from self._sees_key(scanner)):
            yield from scanner.expect(self.before_key)
            key, _ = yield from scanner.collect((self.after_key,))
            yield from scanner.expect(self.after_key)
            types = yield from self._open_value(scanner, key.strip(), schema)
            write(f"{lead}{quoted(key.strip())}: ")
            yield from self._read_value(scanner, write, types)
            lead = ", "
        if lead == "{":
            if not (yield from scanner.sees(closing)):
                raise MalformedError
            write("{}")
        elif not (yield from self._is_cut_short(scanner)):
            write("}")

    def _sees_key(self, scanner: Scanner) -> Reading[bool]:
        yield from scanner.span(SPACE)
        return (yield from scanner.sees(self.before_key))

    def _is_cut_short(self, scanner: Scanner) -> Reading[bool]:
        """Whether the reply ends where another argument may have been about to begin."""
        return self.before_key.startswith((yield from scanner.peek(len(self.before_key))))

    def _open_value(self, scanner: Scanner, key: str, schema: Json) -> Reading[set[str]]:
        """Read up to the value, and say which JSON types it may have."""
        if self.before_json:
            yield from scanner.span(SPACE)
            is_json = yield from scanner.sees(self.before_json.strip())
            yield from scanner.expect(self.before_json if is_json else self.before_value)
            return set() if is_json else {"string"}
        yield from scanner.expect(self.before_value)
        declared = schemas.keyword(schema, "properties", dict).get(key)
        return {option["type"] for option in schemas.alternatives(declared, schema)}

    def _read_value(self, scanner: Scanner, write: Sink, types: set[str]) -> Reading[None]:
        if (yield from scanner.sees(self.padding)):
            scanner.take(len(self.padding))
        closers = (self.padding + self.after_value, self.after_value)
        if types == {"string"}:
            yield from stream_text(scanner, write, closers)
        else:
            text, closer = yield from scanner.collect(closers)
            scanner.take(len(closer))
            write(guessed(text, types) if closer else text)

    def rule(self, lark: Lark, schema: Json) -> str:
        arguments = []
        for key, declared, required in schemas.members(schema):
            named = f"{lark.marker(self.before_key)} {lark.text(key)}"
            value = lark.either(self._value_rules(lark, declared, schema))
            ending = lark.marker(self.after_argument)
            argument = lark.rule(f"{named} {lark.marker(self.after_key)} {value} {ending}")
            arguments.append(argument if required else f"{argument}?")
        return " ".join(arguments) or BLANK_LINE

    def _value_rules(self, lark: Lark, declared: Any, root: Json) -> list[str]:
        closing = self.padding + self.after_value
        rules = []
        for option in schemas.alternatives(declared, root):
            is_text = option["type"] == "string"
            tag = self.before_value if is_text else self.before_json or self.before_value
            if constants := schemas.constants(option):
                spelled = lark.either(map(lark.text if is_text else lark.scalar, constants))
                value = f"{spelled} {lark.marker(closing)}"
            elif is_text:
                value = lark.text_until(closing, option)
            else:
                value = f"{lark.json(schemas.standalone(option, root))} {lark.marker(closing)}"
            rules.append(f"{lark.marker(tag + self.padding)} {value}")
        return rules
