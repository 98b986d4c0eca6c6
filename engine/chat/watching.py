"""Follows a reply as it is sampled, to say when it thinks and when it begins a call."""

import re
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from engine.chat.constraints import Constraint
from engine.models.templates.formats import Thinking, ToolFormat, steps
from engine.models.templates.reply import ReplyShape, Start
from engine.models.templates.scanner import words
from engine.protocol.errors import RequestError

REMEMBERED_CHARACTERS = 512
AFTER_A_CALL, PROSE = "\0", "."  # stand for the text that has been let go
NOT_A_MENTION = r"(?<![`'\" ])"  # prose that names a marker is not forced to become a call


class ThoughtWatch:
    def __init__(self, shape: ReplyShape, thinking: Thinking) -> None:
        self.closing = thinking.closing
        self.is_thinking = shape.start is Start.THINKING
        self._is_over = shape.start is Start.ANSWERING
        self._opening = "".join((shape.answer.lead + thinking.opening).split())
        self._text = ""

    def split(self, text: str) -> tuple[str, str]:
        """The part of the reply's next text that is thinking, and the part that comes after."""
        if self._is_over:
            return "", text
        self._text += text
        if not self.is_thinking:
            begun = "".join(self._text.split())
            self.is_thinking = begun.startswith(self._opening)
            self._is_over = not (self.is_thinking or self._opening.startswith(begun))
            if not self.is_thinking:
                return "", text
        _, found, after = self._text.partition(self.closing.strip())
        self._text = self._text[-len(self.closing) :]
        self.is_thinking, self._is_over = not found, bool(found)
        return text[: len(text) - len(after)], after


class CallWatch:
    """Leaves a reply free until it begins a call, and holds each call to its tool's schema."""

    def __init__(
        self,
        shape: ReplyShape,
        spec: ToolFormat,
        call: Constraint,
        tokenize: Callable[[str], list[int]],
    ) -> None:
        self._openings = [(re.compile(pattern), text) for pattern, text in _openings(shape, spec)]
        self._call = call
        self._tokenize = tokenize
        self._active: Constraint | None = None
        self._begun: str | None = None
        """The start of a call, which the grammar has yet to be shown."""
        self._text = ""

    @property
    def is_active(self) -> bool:
        return self._active is not None or self._begun is not None

    def mask(self, logits: NDArray[np.float32]) -> None:
        self._enter_call()
        try:
            if self._active:
                self._active.mask(logits)
        except RequestError:  # too intricate to follow, which is no reason to lose the reply
            self._active = None

    def accept(self, token: int) -> None:
        self._enter_call()
        if self._active:
            self._active.accept(token)

    def read(self, answer: str) -> None:
        """Called after each token, with what it added to the answer."""
        self._enter_call()
        if self._active:
            if self._active.is_complete:
                self._active, self._text = None, AFTER_A_CALL
            return
        self._text += answer
        for pattern, spelled in self._openings:
            if found := pattern.search(self._text):
                self._begun = found.expand(spelled) + self._text[found.end() :]
                self._text = PROSE
                return
        if len(self._text) > 2 * REMEMBERED_CHARACTERS:
            self._text = PROSE + self._text[-REMEMBERED_CHARACTERS:]

    def _enter_call(self) -> None:
        if (begun := self._begun) is not None:
            call, self._begun = self._call.copy(), None
            self._active = call if call.accept_all(self._tokenize(begun)) else None


def _openings(shape: ReplyShape, spec: ToolFormat) -> Iterator[tuple[str, str]]:
    """Patterns that show that a call has begun, each with the template's spelling of its match."""

    def loose(literal: str) -> str:
        return r"\s*".join(map(re.escape, words(literal)))

    def exact(literal: str) -> str:
        return literal.rstrip().replace("\\", "\\\\")

    for spelling in reversed(spec.spellings):
        opening, first, following, *_ = steps(spelling)
        whole = spec.begin + opening
        if spec.triggers:
            yield loose(whole), exact(whole)
        elif first == "$name":  # with no marker, only a tool's name tells a call from an answer
            names, sequel = "|".join(map(re.escape, shape.tools)), following[:1]
            joints = filter(None, map(loose, [shape.answer.before_calls, spec.between]))
            start = rf"(?:\A\s*(?:{loose(shape.answer.lead)})?|{'|'.join([*joints, AFTER_A_CALL])})"
            pattern = rf"{start}\s*{loose(opening)}({names}){re.escape(sequel)}"
            yield pattern, rf"{exact(whole)}\g<1>{sequel}"
        if spec.triggers and words(later := spec.between + opening):
            yield rf"{AFTER_A_CALL}\s*{loose(later)}", exact(later)
    for marker in spec.sure_triggers(shape.answer):
        begun = steps(spec.call)[0] if marker == spec.shortcut else marker
        yield NOT_A_MENTION + re.escape(marker), exact(begun)
