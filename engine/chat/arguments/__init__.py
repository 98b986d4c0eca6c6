"""The ways in which models spell the arguments of a call. Each is read into JSON text."""

from typing import Protocol

from engine.chat.lark import Lark
from engine.chat.scanner import Reading, Scanner, Sink
from engine.protocol.errors import Json


class Arguments(Protocol):
    def spell(self, key: str, value: str) -> str:
        """One string argument, as a template of this format writes it."""

    def markers(self) -> str:
        """All of this spelling's own text, in which special tokens may occur."""

    def read(self, scanner: Scanner, write: Sink, schema: Json, closing: str) -> Reading[None]:
        """Stream the arguments to `write` as a JSON object. `closing` is the word that follows.

        A reply that is cut short leaves the object open, so that no client runs half a command.
        """

    def rule(self, lark: Lark, schema: Json) -> str:
        """The grammar of the arguments that `schema` allows."""
