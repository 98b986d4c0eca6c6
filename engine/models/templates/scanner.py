"""Reads text that arrives in pieces as if it were all there.

Each reading method is a generator that pauses when it needs more text, so a parser built on them
is straight-line code: `name = yield from scanner.span(NAME)`. No outcome depends on where the
pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

SPACE = re.compile(r"\s+")
WORD = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]|\w+(?=<\|)|\S+")


class MalformedError(Exception):
    """The text stopped following the format."""


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        self._taken: list[str] = []
        self._looks_ahead = 0
        self.is_cut_short = False
        """The text ended at a limit, and not because the model was done."""

    def push(self, text: str) -> None:
        if not self._looks_ahead:
            self._text, self._position = self._text[self._position :], 0
        self._text += text

    def end(self, *, is_cut_short: bool = False) -> None:
        self._ended, self.is_cut_short = True, is_cut_short

    def look_ahead(self, reading: Reading[T]) -> Reading[T]:
        """The result of `reading`, with all that it read left unread."""
        position, taken = self._position, len(self._taken)
        self._looks_ahead += 1
        result = yield from reading
        self._looks_ahead -= 1
        self._position = position
        del self._taken[taken:]
        return result

    def settle(self) -> str:
        """The text read since the last call: what a failed attempt must hand on as content."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def take(self, count: int) -> str:
        """Read text that is known to be there."""
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        self._taken.append(text)
        return text

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Stream text up to the first marker, which is returned and left unread. "" is the end."""
        while True:
            found = _finder(markers, self._ended).search(self._text, self._position)
            stop = found.start() if found else len(self._text)
            if stop > self._position:
                sink(self.take(stop - self._position))
            if found and not found.lastgroup:
                return found.group()
            if self._ended:
                return ""
            yield

    def collect(self, markers: tuple[str, ...]) -> Reading[tuple[str, str]]:
        """The text up to the first marker, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Read a run of characters of one class."""
        pieces = []
        while True:
            if found := run.match(self._text, self._position):
                pieces.append(self.take(len(found.group())))
            if self._ended or self._position < len(self._text):
                return "".join(pieces)
            yield

    def peek(self, count: int) -> Reading[str]:
        while len(self._text) - self._position < count and not self._ended:
            yield
        return self._text[self._position : self._position + count]

    def sees(self, word: str) -> Reading[bool]:
        """Whether exactly `word` is next. It answers as soon as that is certain."""
        while True:
            ahead = self._text[self._position : self._position + len(word)]
            if ahead == word or self._ended or not word.startswith(ahead):
                return ahead == word
            yield

    def accept(self, literal: str) -> Reading[bool]:
        """Read the words of `literal` that come next, however they are spaced. Did all come?"""
        complete = True
        for word in words(literal):
            yield from self.span(SPACE)
            if (yield from self.sees(word)):
                self.take(len(word))
            else:
                complete = False
        return complete

    def follows(self, literal: str) -> Reading[bool]:
        """Whether all the words of `literal` come next. It reads nothing."""

        def all_come() -> Reading[bool]:
            for word in words(literal):
                if not (yield from self.accept(word)):
                    return False
            return True

        return (yield from self.look_ahead(all_come()))

    def expect(self, literal: str) -> Reading[None]:
        for word in words(literal):
            if not (yield from self.accept(word)):
                raise MalformedError


def ignore(text: str) -> None:
    """A sink."""


@lru_cache(256)  # a reply's own keys are among the literals
def words(literal: str) -> tuple[str, ...]:
    """The parts of a format's text between which a model may add or leave out whitespace."""
    return tuple(WORD.findall(literal))


@lru_cache(256)
def _finder(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Matches a marker or, as the group `partial`, the start of one at the end of the text."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    starts = sorted({marker[:length] for marker in markers for length in range(1, len(marker))})
    if ended or not starts:
        return re.compile(whole)
    return re.compile(rf"{whole}|(?P<partial>{'|'.join(map(re.escape, starts))})\Z")
