"""Turns values that a model wrote without JSON's quoting into JSON text."""

import ast
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from engine.models.templates import schemas
from engine.models.templates.scanner import Reading, Scanner, Sink

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
LONGEST_PYTHON_LITERAL = 2**18


class Around(NamedTuple):
    """A call's own text on either side of its arguments."""

    opening: str = ""
    closing: str = ""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def guessed(text: str, types: Collection[str] = ()) -> str:
    """`text` as the JSON value that it looks like, and otherwise as a string.

    Where `types` allows a string, it stays one unless it looks like another allowed type.
    """
    spelled = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    try:
        value = orjson.loads(spelled)
    except orjson.JSONDecodeError:
        if (value := _python_collection(spelled)) is None:
            return quoted(text)
        spelled = orjson.dumps(value).decode()
    kind = schemas.TYPE_NAMES[type(value)]
    fits = kind in types or (kind == "integer" and "number" in types)
    return quoted(text) if "string" in types and (kind == "string" or not fits) else spelled


def _python_collection(text: str) -> Any:
    """Some templates print a list as Python does, so their models have learnt to."""
    if text.startswith(("[", "{")) and len(text) <= LONGEST_PYTHON_LITERAL:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return orjson.loads(orjson.dumps(ast.literal_eval(text)))
    return None


def read_raw(
    scanner: Scanner,
    sink: Sink,
    closers: tuple[str, ...],
    ends_here: Callable[[str], Reading[bool]],
) -> Reading[bool]:
    """Pass on text in which nothing is escaped. Returns whether it was closed.

    A closer is part of the text, unless `ends_here` finds that the call goes on after it.
    """

    def is_real(closer: str) -> Reading[bool]:
        scanner.take(len(closer))
        return (yield from ends_here(closer))

    while closer := (yield from scanner.until(closers, sink)):
        if (yield from scanner.look_ahead(is_real(closer))):
            scanner.take(len(closer))
            return True
        sink(scanner.take(len(closer)))
    return False


def stream_text(
    scanner: Scanner,
    write: Sink,
    closers: tuple[str, ...],
    ends_here: Callable[[str], Reading[bool]],
) -> Reading[bool]:
    """The same, as a JSON string."""
    write('"')
    is_closed = yield from read_raw(scanner, lambda t: write(quoted(t)[1:-1]), closers, ends_here)
    write('"' * is_closed)
    return is_closed
