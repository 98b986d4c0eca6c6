"""Writes a grammar in llguidance's dialect of Lark. Methods take and return its expressions."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from engine.chat import limits, schemas
from engine.chat.constraints import too_large
from engine.chat.scanner import words
from engine.protocol.errors import Json

JSON_OPTIONS = {
    # Room to indent, but too little for a weak model to fill its reply with whitespace.
    "whitespace_pattern": r" |\n[ \t]{0,20}",
    # Generated schemas are full of keywords that no grammar can express, such as `uniqueItems`.
    "lenient": True,
    "coerce_one_of": True,
}


class Lark:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are the vocabulary's special tokens that occur in the format's markers."""
        self._tokens = tokens
        longest_first = sorted(tokens, key=len, reverse=True)
        self._any_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by body: llguidance has room for only 65,000 symbols
        self._count = 0
        self._size = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def declare(self) -> str:
        """A name for a rule that is defined later, so that rules can be recursive."""
        self._count += 1
        return f"rule{self._count}"

    def define(self, name: str, body: str) -> str:
        self._size += len(body)
        if self._size > limits.MAX_GRAMMAR_CHARS:
            raise too_large()
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.define(self.declare(), body)
        return self._names[body]

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(dict.fromkeys(options)))

    def text(self, text: str) -> str:
        """Exactly this text, never as a special token."""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def marker(self, marker: str) -> str:
        """A format's own text, with special tokens where the vocabulary has them."""
        pieces = filter(None, self._any_token.split(marker))
        spelled = (f"<[{self._tokens[p]}]>" if p in self._tokens else self.text(p) for p in pieces)
        return " ".join(spelled) or '""'

    def text_until(self, marker: str, schema: Json | None = None) -> str:
        """Any text of a length that `schema` allows, and then `marker`."""
        shortest, longest = (schemas.count(schema, name) for name in ("minLength", "maxLength"))
        anything = f"/(?s:.{{{shortest or 0},{'' if longest is None else longest}}})/"
        with_marker = f"(/(?s:.*)/ {self.text(words(marker)[0])} /(?s:.*)/)"
        # The lexer is greedy and never backs up. Plain text at the start of the marker must be
        # part of the same lexeme, or the free text would swallow it.
        plain = self._any_token.split(marker)[0]
        body = f"({anything} & ~{with_marker}) {self.text(plain)}"
        if body not in self._names:
            self._names[body] = self.define(self.declare().upper(), body)
        return f"{self._names[body]} {self.marker(marker.removeprefix(plain))}"

    def json(self, schema: Json) -> str:
        with_options = schemas.closed(schema) | {"x-guidance": JSON_OPTIONS}
        return self.rule(f"%json {json.dumps(with_options)}")

    def scalar(self, value: Any) -> str:
        """A constant that is not a string. Some templates spell it as Python does."""
        spelled = self.text(json.dumps(value, ensure_ascii=False))
        if value is None or isinstance(value, bool):
            return f"({spelled} | {self.text(str(value))})"
        return spelled
