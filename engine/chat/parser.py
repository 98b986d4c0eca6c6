"""Splits a model's text, as it streams, into thinking, content and tool calls."""

from engine.chat.calls import read_calls
from engine.chat.channels import read_channels
from engine.chat.deltas import Deltas
from engine.chat.formats import Thinking, ToolFormat
from engine.chat.reply import ReplyShape, Start
from engine.chat.scanner import SPACE, Reading, Scanner
from engine.protocol.errors import Json


class ReplyParser:
    """Takes time in proportion to the reply's length, and accepts any text at all."""

    def __init__(self, shape: ReplyShape) -> None:
        self._shape = shape
        self._scanner = Scanner()
        self._deltas = Deltas(
            calls_may_follow=shape.calls is not None, parallel_calls=shape.parallel_calls
        )
        self._reading = self._read()

    @property
    def called_tools(self) -> bool:
        return self._deltas.calls > 0

    def feed(self, text: str) -> list[Json]:
        """The OpenAI chat deltas that are certain now."""
        self._scanner.push(text)
        next(self._reading, None)
        return self._deltas.drain()

    def finish(self) -> list[Json]:
        """The deltas of the text that was held back in case it began a marker."""
        self._scanner.end()
        return self.feed("")

    def _read(self) -> Reading[None]:
        shape = self._shape
        splits = shape.splits_thinking and shape.start is not Start.ANSWERING
        if shape.has_channels and (splits or shape.calls):
            yield from read_channels(self._scanner, self._deltas, shape)
        else:
            if shape.thinking and splits:
                yield from self._read_thinking(shape.thinking)
            if shape.calls:
                yield from self._read_prose_and_calls(shape.calls)
            else:
                yield from self._scanner.until((), self._deltas.content)
        self._deltas.end()

    def _read_thinking(self, thinking: Thinking) -> Reading[None]:
        scanner, calls = self._scanner, self._shape.calls
        if self._shape.start is Start.MAY_THINK:
            if not (yield from self._opens(thinking.opening.strip())):
                return
            yield from scanner.expect(thinking.opening)
            yield from scanner.span(SPACE)
        # A grammar leaves thinking free up to its closing marker, so a call in it is not the call.
        may_call = calls and calls.ends_thinking and not self._shape.is_constrained
        closing = thinking.closing.strip()
        stops = (closing, *calls.triggers[:1]) if calls and may_call else (closing,)
        if (yield from scanner.until(stops, self._deltas.reasoning)) == closing:
            scanner.take(len(closing))
            yield from scanner.span(SPACE)

    def _read_prose_and_calls(self, calls: ToolFormat) -> Reading[None]:
        scanner, deltas, tools = self._scanner, self._deltas, self._shape.tools
        if not calls.triggers and (yield from self._opens(calls.call_opening)):
            yield from read_calls(scanner, deltas, calls, tools)
        while (yield from scanner.until(calls.triggers, deltas.content)):
            yield from read_calls(scanner, deltas, calls, tools)

    def _opens(self, marker: str) -> Reading[bool]:
        """Whether `marker` comes before any prose. If not, the whitespace so far is content."""
        space = yield from self._scanner.span(SPACE)
        if not (found := (yield from self._scanner.sees(marker))):
            self._deltas.content(space)
        return found
