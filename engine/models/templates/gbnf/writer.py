"""Writes GBNF. It has no way to say "any text but this", so that is spelled out as an automaton."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from engine.models.templates import limits, schemas
from engine.models.templates.gbnf.json_values import JsonRules
from engine.models.templates.gbnf.patterns import escaped, pattern_rule
from engine.models.templates.grammars import NOTHING, Writer, may_hold_marker, too_large
from engine.protocol.errors import Json

State = TypeVar("State")

MOST_REPETITIONS = 1100  # llama.cpp refuses 2,000
SPACES = " \t\r\n"
START, OTHER = "\0", "\1"  # stand for the beginning of a text, and for any character not named
MENTION = "`"  # stands for each of these
MENTIONS = "`'\" "


class Gbnf(Writer):
    """Markers are written as text, which llama.cpp lets a special token match too."""

    DEFINES = " ::= "

    def __init__(self) -> None:
        super().__init__()
        self._deadline = time.thread_time() + limits.MAX_GBNF_SECONDS
        self._json: JsonRules | None = None
        self._automata: dict[tuple[str, ...], str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join([f"root ::= {start}", *self._lines])

    def rule(self, body: str) -> str:
        self._check_time()
        return super().rule(body)

    def define(self, name: str, body: str) -> str:
        self._check_time()
        return super().define(name, body)

    def text(self, text: str) -> str:
        return f'"{escaped(text.replace(START, ""))}"'  # no token can match a null character

    def marker(self, marker: str) -> str:
        return self.text(marker)

    def regex(self, pattern: str) -> str:
        return pattern_rule(self, f"^({pattern})$")

    def repeat(self, item: str, fewest: int, most: int | None) -> str:
        bound = "" if most is None or most > MOST_REPETITIONS else most
        return self.rule(f"{self.rule(item)}{{{min(fewest, MOST_REPETITIONS)},{bound}}}")

    def json(self, schema: Json, root: Json | None = None) -> str:
        root = root or schema
        if not (self._json and self._json.root is root):
            self._json = JsonRules(self, root)
        return self._json.rule(schemas.alternatives(schema, root))

    def text_until(
        self, marker: str, schema: Json | None = None, sequels: Sequence[str] = ()
    ) -> str:
        if pattern := pattern_rule(self, schemas.keyword(schema, "pattern", str)):
            return f"{pattern} {self.text(marker)}"
        fewest, most = schemas.bounds(schema, "Length")
        step, last = self._step(marker, ""), self._step(marker, marker)
        if most is None or most > MOST_REPETITIONS:
            text = f"{self.repeat(step, fewest, None)} {last}"
        else:
            shorter = [f"{self.repeat(step, fewest, most - 1)} {last}"] if fewest < most else []
            text = self.either([f"{self.repeat(step, fewest, most)} {self.text(marker)}", *shorter])
        if sequels and may_hold_marker(most):
            return f"{text} {self.repeat(self._more(marker, sequels), 0, None)}"
        return text

    def long_text_until(self, marker: str, characters: int) -> str:
        """For a bound that may be far greater than llama.cpp lets anything repeat."""
        step = self._step(marker, "")
        blocks, rest = divmod(characters, MOST_REPETITIONS)
        block = self.repeat(step, MOST_REPETITIONS, MOST_REPETITIONS)
        options = [f"{self.repeat(block, blocks, blocks)} {self.repeat(step, 0, rest)}"]
        if blocks:
            part = self.repeat(step, 0, MOST_REPETITIONS)
            options.append(f"{self.repeat(block, 0, blocks - 1)} {part}")
        return f"{self.either(options)} {self.text(marker)}"

    def free_text(self, sequels: Mapping[str, str | None]) -> str:
        """Any text, which may end anywhere, until one of these words. Then comes its sequel.

        A word with no sequel does nothing but hide the shorter words that it ends with.
        """

        def advance(seen: str, character: str) -> str | None:
            if seen == START and character in SPACES:
                return START
            return None if sequels.get(seen) else _advance(seen, character, sequels)

        characters = "".join(sequels) + SPACES + MENTIONS
        return self._automaton(START, characters, advance, lambda s: sequels.get(s) or NOTHING)

    def _check_time(self) -> None:
        """A small schema can stand for countless unions."""
        if time.thread_time() > self._deadline:
            raise too_large()

    def _step(self, marker: str, goal: str) -> str:
        """Text up to where it has either the whole marker or no start of it, as `goal` says.

        Most steps are a single character.
        """

        def advance(seen: str, character: str) -> str | None:
            following = _advance(seen, character, [marker])
            is_astray = following in ("", marker) and following != goal
            return None if seen == goal or is_astray else following

        if (key := (goal, marker)) not in self._automata:
            self._automata[key] = self._automaton(
                START, marker, advance, lambda seen: NOTHING * (seen == goal)
            )
        return self._automata[key]

    def _more(self, marker: str, sequels: Sequence[str]) -> str:
        """Text that begins with none of `sequels`, and then `marker`."""

        def advance(state: tuple[str, str], character: str) -> tuple[str, str] | None:
            seen, begun = state[0], (state[1] + character).lstrip(SPACES)
            if seen == marker or begun in sequels:
                return None
            may_be_sequel = any(sequel.startswith(begun) for sequel in sequels)
            return _advance(seen, character, [marker]), begun if may_be_sequel else OTHER

        if (key := (marker, START, *sequels)) not in self._automata:
            characters = marker + "".join(sequels) + SPACES
            self._automata[key] = self._automaton(
                ("", ""), characters, advance, lambda state: NOTHING * (state[0] == marker)
            )
        return self._automata[key]

    def _automaton(
        self,
        start: State,
        characters: str,
        advance: Callable[[State, str], State | None],
        sequel: Callable[[State], str],
    ) -> str:
        """A rule for each state. `advance` gives None to refuse, and `sequel` "" for no way out."""
        names, pending = {start: self.declare()}, [start]
        while pending:
            state, leads = pending.pop(), defaultdict[State | None, str](str)
            usual = advance(state, OTHER)
            for character in sorted({*characters} - {START}):
                if (following := advance(state, character)) != usual:
                    leads[following] += escaped(character)
            leads[usual] = "^" + ("".join(leads.values()) or escaped(START))
            options = []
            for following, spelled in leads.items():
                if following is not None:
                    if following not in names:
                        names[following] = self.declare()
                        pending.append(following)
                    options.append(f"[{spelled}] {names[following]}")
            self.define(names[state], " | ".join(filter(None, [*options, sequel(state)])))
        return names[start]


def _advance(seen: str, character: str, words: Collection[str]) -> str:
    """The longest end of the text that begins one of the words."""
    text, firsts = seen + character, {word[0] for word in words}
    for at, first in enumerate(text):
        for spelled in firsts & ({first, MENTION} if first in MENTIONS else {first}):
            end = spelled + text[at + 1 :]
            if any(word.startswith(end) for word in words):
                return end
    return ""
