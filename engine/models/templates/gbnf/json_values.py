"""JSON that follows a schema. A keyword that is not read here is relaxed."""

import json
import math

from engine.models.templates import schemas
from engine.models.templates.gbnf.patterns import integers, pattern_rule
from engine.models.templates.grammars import ValueRules, Writer
from engine.protocol.errors import Json

LARGEST_INTEGER = 10**20 - 1
CHARACTER = r'[^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4})'
DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
FORMATS = {
    "date": f"^{DATE}$",
    "time": f"^{TIME}$",
    "date-time": f"^{DATE}T{TIME}$",
    "uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}


class JsonRules(ValueRules):
    def __init__(self, writer: Writer, root: Json) -> None:
        super().__init__(writer, root)
        # Room to indent, but too little for a weak model to fill its reply with whitespace.
        self.space = writer.rule(r'(" " | "\n" [ \t]{0,20})?')

    def _key(self, name: str | None) -> str:
        return self._simple_value({"type": "string", "enum": [] if name is None else [name]})

    def _simple_value(self, schema: Json) -> str:
        writer = self._writer
        if constants := schemas.constants(schema):
            spellings = (
                json.dumps(value, ensure_ascii=False, separators=separators)
                for value in constants
                for separators in ((", ", ": "), (",", ":"))
            )
            return writer.either(map(writer.text, spellings))
        if schema["type"] == "integer":
            return writer.rule(integers(*_integer_bounds(schema)))
        if schema["type"] == "number":
            digits = r"(0|[1-9]\d{0,19})(\.\d{1,20})?([eE][+-]?\d{1,3})?"
            is_signed = max(_given(schema, "minimum", "exclusiveMinimum"), default=-1) < 0
            return writer.regex("-?" * is_signed + digits)
        pattern = schemas.keyword(schema, "pattern", str)
        pattern = pattern or FORMATS.get(schemas.keyword(schema, "format", str), "")
        text = pattern_rule(writer, pattern, in_json=True)
        text = text or writer.repeat(CHARACTER, *schemas.bounds(schema, "Length"))
        return rf'"\"" {text} "\""'


def _integer_bounds(schema: Json) -> tuple[int, int]:
    lows = [math.ceil(n) for n in _given(schema, "minimum")]
    lows += [math.floor(n) + 1 for n in _given(schema, "exclusiveMinimum")]
    highs = [math.floor(n) for n in _given(schema, "maximum")]
    highs += [math.ceil(n) - 1 for n in _given(schema, "exclusiveMaximum")]
    low, high = max([-LARGEST_INTEGER, *lows]), min([LARGEST_INTEGER, *highs])
    return (low, high) if low <= high else (-LARGEST_INTEGER, LARGEST_INTEGER)


def _given(schema: Json, *names: str) -> list[float]:
    return [schema[name] for name in names if type(schema.get(name)) in (int, float)]
