"""Finds how a template writes tool calls."""

import re
from collections.abc import Callable
from dataclasses import replace

from engine.models.templates.arguments import Arguments
from engine.models.templates.arguments.braced import BracedArguments
from engine.models.templates.arguments.nested import NestedArguments
from engine.models.templates.arguments.plain_json import JsonArguments
from engine.models.templates.arguments.pythonic import PythonArguments
from engine.models.templates.arguments.tagged import TaggedArguments
from engine.models.templates.derivation.pieces import shared_end, shared_start
from engine.models.templates.derivation.trials import (
    CALL_ID,
    KEY,
    NAME,
    OTHER_KEY,
    TEXT,
    VALUE,
    Trials,
)
from engine.models.templates.formats import ToolFormat, steps

OTHER_VALUES = {
    "integer": 77,
    "number": 7.5,
    "boolean": True,
    "array": [],
    "object": {},
    "null": None,
}
MEMBER = r'\s*"\w+"\s*:\s*(?:"\$(?:name|id|index)"|"\w+"|\$arguments)\s*'
ENVELOPE = re.compile(rf"\{{(?={MEMBER}[,}}])(?=[^{{}}]*\$name)(?=[^{{}}]*\$arguments)[^{{}}]*\}}")


def find_calls(trials: Trials, cut_turn_start: Callable[[str], str]) -> ToolFormat | None:
    call = {KEY: VALUE}
    once, twice = (cut_turn_start(trials.reply("", "", *[call] * count)) for count in (1, 2))
    if not (NAME in once and (found := _find_arguments(trials, once))):
        return None
    arguments, spelled = found
    once, twice = (_with_placeholders(text, spelled) for text in (once, twice))
    envelope = ENVELOPE.search(once)
    before, *parts, after = steps(ENVELOPE.sub("$object", once))
    both = steps(ENVELOPE.sub("$object", twice))
    turn_end = trials.reply(TEXT).partition(TEXT)[2]
    spec = ToolFormat(call="", arguments=arguments, envelope=envelope[0] if envelope else "")

    if len(both) == 2 * len(parts) + 3:
        middle, end = both[len(parts) + 1], both[-1]
        closing = shared_start(after, middle).rstrip()
        opening = shared_end(before, middle.removeprefix(closing)).lstrip()
        line = closing.rpartition("\n")[2]
        if line != closing and before.removesuffix(opening).endswith(line):  # a prefix of each tag
            closing, opening = closing.removesuffix(line).rstrip(), line + opening
        between = middle.removeprefix(closing).removesuffix(opening)
        spec = replace(spec, begin=before.removesuffix(opening).lstrip(), between=between)
    else:  # it refuses or drops a second call
        opening, closing, end = before, re.split(r"[<\[]", after)[0].rstrip(), after
        spec = replace(spec, parallel=False, between="; ")
    end = end.removeprefix(closing).rstrip()
    if kept := end.removesuffix(shared_end(end, turn_end.rstrip())):
        end = kept + re.split(r"(?<=>)", end.removeprefix(kept))[0] * kept[-1].isalnum()
    else:
        end = ""
    spec = replace(spec, call=opening + "".join(parts) + closing, end=end)
    if "<|channel|>" in spec.call:  # whose reader also follows the headers between calls
        return replace(spec, call=" " + spec.call.lstrip(), between=spec.between.rstrip(), end="")
    return replace(spec, call=spec.call.lstrip())


def _with_placeholders(text: str, arguments: str) -> str:
    text = text.replace(arguments, "$arguments").replace(NAME, "$name").replace(CALL_ID, "$id")
    return re.sub(r'(?<=[":])[012](?=["<])', "$index", text)


def _find_arguments(trials: Trials, once: str) -> tuple[Arguments, str] | None:
    """Their syntax, and how the trial call's one argument is spelled in it."""
    if found := re.search(rf'\{{\s*"{KEY}"\s*:\s*"{VALUE}"\s*\}}', once):
        return JsonArguments(), found[0]
    if found := re.search(rf"\{{{KEY}:(\S+){VALUE}\1\}}", once):
        return BracedArguments(found[1]), found[0]
    if found := re.search(rf"(?<=\(){KEY}=(['\"]){VALUE}\1(?=\))", once):
        return PythonArguments(found[1]), found[0]
    if found := re.search(rf"(\S*)<{KEY}>{VALUE}\1</{KEY}>", once):
        return NestedArguments(found[1]), found[0]
    return _find_tags(trials, once)


def _find_tags(trials: Trials, once: str) -> tuple[Arguments, str] | None:
    def around(value: object, spelled: str) -> list[str]:
        """The text from the key to the value, and the text after that."""
        rendered = trials.reply("", "", {KEY: value}).partition(KEY)[2]
        return re.split(spelled, rendered, maxsplit=1)

    two = trials.reply("", "", {KEY: VALUE, OTHER_KEY: VALUE})
    if not (found := re.search(f"(?s){KEY}(.+?){VALUE}(.+?){OTHER_KEY}.+?{VALUE}(.*)", two)):
        return None
    opening, gap, rest = found.groups()
    closer = shared_start(gap, rest).rstrip()
    before_key = gap.removeprefix(closer)
    spelled = f"{before_key}{KEY}{opening}{VALUE}{closer}"
    if not (closer and before_key.strip() and spelled in once):
        return None
    openings = {"string": opening}
    for kind, value in OTHER_VALUES.items():
        before, *after = around(value, rf"[\w.]*(\[\]|\{{\}})?{re.escape(closer)}")
        openings[kind] = before if after else opening
    before, *after = around(f"{VALUE}<&\n{VALUE}", f"{VALUE}<&\n{VALUE}")
    verbatim = (before.removeprefix(opening), after[0].partition(closer)[0]) if after else ("", "")
    return TaggedArguments(before_key, openings, closer, verbatim), spelled
