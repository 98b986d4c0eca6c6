"""Turns values that a model wrote without JSON's quoting into JSON text."""

import json
from collections.abc import Collection

import orjson

from engine.chat import schemas
from engine.chat.scanner import Reading, Scanner, Sink

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def guessed(text: str, types: Collection[str] = ()) -> str:
    """`text` as the JSON value that it looks like, and otherwise as a string.

    Where `types` allows a string, it stays one unless it looks like another allowed type.
    """
    spelled = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    try:
        kind = schemas.TYPE_NAMES[type(orjson.loads(spelled))]
    except orjson.JSONDecodeError:
        return quoted(text)
    fits = kind in types or (kind == "integer" and "number" in types)
    return quoted(text) if "string" in types and (kind == "string" or not fits) else spelled


def stream_text(scanner: Scanner, write: Sink, closers: tuple[str, ...]) -> Reading[None]:
    """Stream raw text as a JSON string, and read the marker that closes it."""
    write('"')
    if closer := (yield from scanner.until(closers, lambda text: write(quoted(text)[1:-1]))):
        scanner.take(len(closer))
        write('"')
