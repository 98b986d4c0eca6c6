"""The ways in which models spell the arguments of a call. Each is read into JSON text."""

from typing import Protocol

from engine.models.templates.arguments.values import Around
from engine.models.templates.grammars import Writer
from engine.models.templates.scanner import Reading, Scanner, Sink
from engine.protocol.errors import Json


class Arguments(Protocol):
    def markers(self) -> list[str]:
        """All of this syntax's own text, in which special tokens may occur."""

    def read(self, scanner: Scanner, write: Sink, schema: Json, around: Around) -> Reading[None]:
        """Stream the arguments to `write` as a JSON object.

        A reply that is cut short leaves the object open, so that no client runs half a command.
        """

    def rule(self, writer: Writer, schema: Json, around: Around) -> str:
        """The grammar of the arguments that `schema` allows."""
