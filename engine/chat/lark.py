"""Writes a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence

from engine.chat import relaxing
from engine.models.templates import schemas
from engine.models.templates.grammars import NOTHING, Writer, may_hold_marker
from engine.protocol.errors import Json

ANYTHING = "/(?s:.*)/"


class Lark(Writer):
    DEFINES = ": "

    def __init__(self, tokens: Mapping[str, int], *, relaxes: bool = False) -> None:
        """`tokens` are the vocabulary's special tokens that occur in the format's markers."""
        super().__init__()
        self._tokens = tokens
        self._relaxes = relaxes
        longest_first = sorted(tokens, key=len, reverse=True)
        self._any_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def text(self, text: str) -> str:
        """Never as a special token."""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def marker(self, marker: str) -> str:
        pieces = filter(None, self._any_token.split(marker))
        spelled = (f"<[{self._tokens[p]}]>" if p in self._tokens else self.text(p) for p in pieces)
        return " ".join(spelled) or NOTHING

    def regex(self, pattern: str) -> str:
        return f"/{pattern}/"

    def text_until(
        self, marker: str, schema: Json | None = None, sequels: Sequence[str] = ()
    ) -> str:
        shortest, longest = schemas.bounds(schema, "Length")
        conditions = [f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"]
        if pattern := relaxing.as_lexeme(schemas.keyword(schema, "pattern", str)):
            conditions.append(pattern)
        text = self._lexeme_until(marker, conditions)
        if not sequels or pattern or not may_hold_marker(longest):
            return text
        starts = " | ".join(map(self.text, dict.fromkeys(sequels)))
        more = self._lexeme_until(marker, [ANYTHING, f"~(/\\s*/ ({starts}) {ANYTHING})"])
        return f"{text} ({more})*"

    def _lexeme_until(self, marker: str, conditions: list[str]) -> str:
        # The lexer is greedy and never backs up. Plain text at the start of the marker must be
        # part of the same lexeme, or the free text would swallow it.
        plain, *tokens = self._any_token.split(marker)
        excluded = plain + tokens[0] if tokens else marker
        without_marker = f"~({ANYTHING} {self.text(excluded.rstrip())} {ANYTHING})"
        body = f"({' & '.join([*conditions, without_marker])}) {self.text(plain)}"
        if body not in self._names:
            self._names[body] = self.define(self.declare().upper(), body)
        return f"{self._names[body]} {self.marker(marker.removeprefix(plain))}"

    def json(self, schema: Json, root: Json | None = None) -> str:
        if root is not None:
            schema = schemas.standalone(schema, root)
        if self._relaxes:
            schema = relaxing.expressible(schema, may_drop_anything=root is not None)
        return self.rule(relaxing.as_rule(schema))
