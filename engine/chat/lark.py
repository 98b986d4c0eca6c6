"""Writes a grammar in llguidance's dialect of Lark. Methods take and return its expressions."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from engine.chat import limits, relaxing, schemas
from engine.chat.constraints import too_large
from engine.protocol.errors import Json

ANYTHING = "/(?s:.*)/"


class Lark:
    def __init__(self, tokens: Mapping[str, int], *, relaxes: bool = False) -> None:
        """`tokens` are the vocabulary's special tokens that occur in the format's markers."""
        self._tokens = tokens
        self._relaxes = relaxes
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

    def text_until(
        self, marker: str, schema: Json | None = None, sequels: Sequence[str] = ()
    ) -> str:
        """Any text that `schema` allows, and then `marker`.

        With `sequels`, the text may hold the marker too, wherever none of them follows it.
        """
        shortest, longest = (schemas.count(schema, name) for name in ("minLength", "maxLength"))
        conditions = [f"/(?s:.{{{shortest or 0},{'' if longest is None else longest}}})/"]
        if pattern := relaxing.as_lexeme(schemas.keyword(schema, "pattern", str)):
            conditions.append(pattern)
        text = self._lexeme_until(marker, conditions)
        if not sequels or pattern or longest is not None:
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
        """`root` is given for a tool's arguments, whose schema is never a reason to refuse."""
        if root is not None:
            schema = schemas.standalone(schema, root)
        if self._relaxes:
            schema = relaxing.expressible(schema, may_drop_anything=root is not None)
        return self.rule(relaxing.as_rule(schema))

    def members(self, schema: Json, member: Callable[[str, Any], str], separator: str = "") -> str:
        """An object's required members in order, and then its others in any order."""
        listed = [(self.rule(member(k, v)), needed) for k, v, needed in schemas.members(schema)]
        required = f" {separator} ".join(rule for rule, needed in listed if needed)
        if not (optional := [rule for rule, needed in listed if not needed]):
            return required
        one = self.either(optional)
        more = f"({separator} {one}){{0,{len(optional)}}}"
        if required:
            return f"{required} {more}"
        return f"({one} {more})?" if separator else more

    def scalar(self, value: Any) -> str:
        """A constant that is not a string. Some templates spell it as Python does."""
        spelled = self.text(json.dumps(value, ensure_ascii=False))
        if value is None or isinstance(value, bool):
            return f"({spelled} | {self.text(str(value))})"
        return spelled
