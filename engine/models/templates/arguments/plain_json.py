"""Arguments as a JSON object: `{"city": "Oslo"}`."""

import orjson

from engine.models.templates.arguments.values import Around
from engine.models.templates.grammars import Writer
from engine.models.templates.scanner import SPACE, MalformedError, Reading, Scanner, Sink
from engine.protocol.errors import Json


class JsonArguments:
    def markers(self) -> list[str]:
        return []

    def read(self, scanner: Scanner, write: Sink, schema: Json, around: Around) -> Reading[None]:
        yield from scanner.span(SPACE)
        if not (yield from scanner.sees("{")):
            raise MalformedError
        depth = 0
        # Outside a string, "<" can only begin a marker: the model forgot a brace.
        while (marker := (yield from scanner.until(("{", "}", '"', "<"), write))) not in ("", "<"):
            if marker == '"':
                yield from stream_string(scanner, write)
                continue
            write(scanner.take(1))
            depth += 1 if marker == "{" else -1
            if depth == 0:
                return

    def rule(self, writer: Writer, schema: Json, around: Around) -> str:
        takes_nothing = not schema.get("properties") and schema.keys() <= {"type", "properties"}
        return (
            writer.text("{}") if takes_nothing else writer.json(schema | {"type": "object"}, schema)
        )


def stream_string(scanner: Scanner, write: Sink) -> Reading[None]:
    """Pass on the JSON string that comes next, with its quotes and escapes."""
    write(scanner.take(1))
    while (yield from scanner.until(('"', "\\"), write)) == "\\":
        write(scanner.take(len((yield from scanner.peek(2)))))
    write(scanner.take(1))


def read_string(scanner: Scanner) -> Reading[str]:
    yield from scanner.span(SPACE)
    if not (yield from scanner.sees('"')):
        raise MalformedError
    pieces: list[str] = []
    yield from stream_string(scanner, pieces.append)
    try:
        return str(orjson.loads("".join(pieces)))
    except orjson.JSONDecodeError:
        raise MalformedError from None
