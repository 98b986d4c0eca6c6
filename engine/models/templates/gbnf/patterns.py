"""Regular expressions and ranges of integers, in GBNF."""

import json
import re
from collections.abc import Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from engine.models.templates.grammars import NOTHING, Writer

Ranges = list[tuple[int, int]]

LONGEST_PATTERN, MOST_GROUPS = 2048, 48  # llama.cpp refuses rules that nest 256 deep
UNWRITABLE = [(0, 0), (0xD800, 0xDFFF)]
ESCAPED_IN_JSON = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
CATEGORIES = {
    "DIGIT": [(0x30, 0x39)],
    "SPACE": [(0x09, 0x0D), (0x20, 0x20)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
}


class _InexpressibleError(Exception):
    pass


def escaped(text: Iterable[str]) -> str:
    """For a literal or a class."""
    return "".join(c if c.isprintable() and c not in '"\\[]^-' else _code(ord(c)) for c in text)


def pattern_rule(writer: Writer, pattern: str, *, in_json: bool = False) -> str:
    """Empty unless the pattern is anchored, and can be expressed."""
    if len(pattern) > LONGEST_PATTERN or pattern.count("(") > MOST_GROUPS:
        return ""
    try:
        match list(_parser.parse(pattern)):
            case [(_parser.AT, _parser.AT_BEGINNING), *nodes, (_parser.AT, _parser.AT_END)]:
                return writer.rule(_sequence(writer, nodes, in_json))
    except (_InexpressibleError, re.error, OverflowError, RecursionError):
        pass
    return ""


def integers(low: int, high: int) -> str:
    options = [*_naturals(max(low, 0), high)]
    options += [f'"-" {option}' for option in _naturals(max(-high, 1), -low)]
    return " | ".join(options)


def _sequence(writer: Writer, nodes: Iterable[Any], in_json: bool) -> str:
    def expression(node: Any) -> str:
        match node:
            case (_parser.SUBPATTERN, (_, 0, 0, inner)):
                return _sequence(writer, inner, in_json)
            case (_parser.BRANCH, (_, options)):
                return writer.either(_sequence(writer, one, in_json) for one in options)
            # llama.cpp refuses to repeat what may be empty.
            case (_parser.MAX_REPEAT | _parser.MIN_REPEAT, (fewest, most, inner)) if (
                most == 1 or inner.getwidth()[0]
            ):
                return writer.repeat(_sequence(writer, inner, in_json), fewest, most)
        return _character(_ranges(node), in_json)

    return " ".join(map(expression, nodes)) or NOTHING


def _ranges(node: Any) -> Ranges:
    match node:
        case (_parser.LITERAL, code):
            return [(code, code)]
        case (_parser.NOT_LITERAL, code):
            return _others([(code, code)])
        case (_parser.ANY, _):
            return _others([(0x0A, 0x0A)])
        case (_parser.RANGE, (low, high)):
            return [(low, high)]
        case (_parser.CATEGORY, category):
            *negation, name = str(category).split("_")[1:]
            return _others(CATEGORIES[name]) if negation else CATEGORIES[name]
        case (_parser.IN, [(_parser.NEGATE, _), *members]):
            return _others(_ranges((_parser.IN, members)))
        case (_parser.IN, members):
            return [one for member in members for one in _ranges(member)]
    raise _InexpressibleError


def _character(ranges: Ranges, in_json: bool) -> str:
    plain = _others(_others(ranges) + UNWRITABLE + ESCAPED_IN_JSON * in_json)
    spans = "".join(escaped(chr(a)) + f"-{escaped(chr(b))}" * (a < b) for a, b in plain)
    options = [f"[{spans}]"] * bool(plain)
    for character in '"\\\n\r\t' * in_json:
        if any(low <= ord(character) <= high for low, high in ranges):
            options.append(f'"{escaped(json.dumps(character)[1:-1])}"')
    if not options:
        raise _InexpressibleError
    return f"({' | '.join(options)})"


def _others(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (0x110000, 0x110000)]:
        gaps += [(start, low - 1)] * (start < low)
        start = max(start, high + 1)
    return gaps


def _code(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x80 else f"\\U{code:08x}"


def _naturals(low: int, high: int) -> Iterator[str]:
    """Each option is some fixed digits, a range of one digit, and then free digits."""
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        head, step = str(low // 10**free), 10**free
        count = min(10 - int(head[-1]), (high - low + 1) // step)
        yield f'"{head[:-1]}" [{head[-1]}-{int(head[-1]) + count - 1}]' + " [0-9]" * free
        low += count * step
