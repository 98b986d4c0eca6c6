"""Splits a model's text, as it streams, into thinking, content and tool calls."""

import re
from dataclasses import replace

from engine.models.templates.calls import read_calls
from engine.models.templates.channels import read_channels
from engine.models.templates.deltas import Deltas
from engine.models.templates.formats import Thinking, ToolFormat
from engine.models.templates.reply import ReplyShape, Start
from engine.models.templates.scanner import SPACE, Reading, Scanner, words
from engine.protocol.errors import Json

MOST_CALLS_AFTER_OPEN_THINKING = 32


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

    def finish(self, *, is_cut_short: bool = False) -> list[Json]:
        """The deltas of the text that was held back in case it began a marker."""
        self._scanner.end(is_cut_short=is_cut_short)
        return self.feed("")

    def _read(self) -> Reading[None]:
        shape = self._shape
        splits = shape.splits_thinking and shape.start is not Start.ANSWERING
        if shape.has_channels and (splits or shape.calls):
            yield from read_channels(self._scanner, self._deltas, shape)
        else:
            yield from self._skip(shape.answer.lead if splits or not shape.thinking else "")
            if shape.thinking and splits:
                yield from self._read_thinking(shape.thinking)
            yield from self._read_answer()
        self._deltas.end()

    def _read_thinking(self, thinking: Thinking) -> Reading[None]:
        scanner, calls, closing = self._scanner, self._shape.calls, thinking.closing.strip()
        if self._shape.start is Start.MAY_THINK:
            if (yield from scanner.follows(closing)):  # as some models say that they will not think
                yield from self._skip(closing)
                return
            if not (yield from self._opens(thinking.opening.strip())):
                return
            yield from scanner.expect(thinking.opening)
            yield from scanner.span(SPACE)
        elif self._shape.padding:
            yield from scanner.span(SPACE)
        triggers = calls.triggers[:1] if calls and not self._shape.is_constrained else ()
        found = yield from scanner.until((closing, *triggers), self._deltas.reasoning)
        if found not in ("", closing):
            held, found = yield from scanner.collect((closing,))
            is_final = not (found or scanner.is_cut_short)
            call_at = self._start_of_final_calls(held, triggers[0]) if is_final else len(held)
            self._deltas.reasoning(held[:call_at])
            scanner.push(held[call_at:])
        scanner.take(len(found))
        yield from scanner.span(SPACE)

    def _start_of_final_calls(self, thought: str, trigger: str) -> int:
        """A call counts in thinking that was never closed, if the model ended its reply with it."""
        starts = [found.start() for found in re.finditer(re.escape(trigger), thought)]
        for start in starts[-MOST_CALLS_AFTER_OPEN_THINKING:]:
            trial = ReplyParser(replace(self._shape, start=Start.ANSWERING))
            if all("tool_calls" in d for d in [*trial.feed(thought[start:]), *trial.finish()]):
                return start
        return len(thought)

    def _read_answer(self) -> Reading[None]:
        scanner, deltas, shape = self._scanner, self._deltas, self._shape
        answer, calls = shape.answer, shape.calls
        is_opened = yield from self._skip(answer.opening)
        if calls and not calls.triggers and not is_opened:
            deltas.content((yield from scanner.span(SPACE)))
            yield from read_calls(scanner, deltas, calls, shape.tools)
        joint, closers = answer.before_calls if calls else "", words(answer.closing)[:1]
        triggers = (*calls.triggers, *words(joint)[:1]) if calls else ()
        while found := (yield from scanner.until((*triggers, *closers), deltas.content)):
            if calls and joint and (yield from scanner.follows(joint)):
                yield from read_calls(scanner, deltas, calls, shape.tools, joint)
            elif found in closers and not (calls and (yield from self._sees_begin(calls))):
                yield from scanner.accept(answer.closing)
            elif calls and found in calls.triggers:
                yield from read_calls(scanner, deltas, calls, shape.tools)
            else:
                deltas.content(scanner.take(len(found)))

    def _sees_begin(self, calls: ToolFormat) -> Reading[bool]:
        return bool(calls.begin) and (yield from self._scanner.follows(calls.begin))

    def _skip(self, marker: str) -> Reading[bool]:
        """Read `marker` if it comes next, with the line break that ends it."""
        if not (marker and (yield from self._scanner.follows(marker))):
            return False
        yield from self._scanner.expect(marker)
        if (padding := marker[len(marker.rstrip()) :]) and (yield from self._scanner.sees(padding)):
            self._scanner.take(len(padding))
        return True

    def _opens(self, marker: str) -> Reading[bool]:
        """Whether `marker` comes before any prose. If not, the whitespace so far is content."""
        space = yield from self._scanner.span(SPACE)
        if not (found := (yield from self._scanner.sees(marker))):
            self._deltas.content(space)
        return found
