"""Finds the markers around a model's thinking, and those around its answer."""

import re

from engine.models.templates.derivation.pieces import MARKER, shared_end, shared_start
from engine.models.templates.derivation.trials import (
    CALL_ID,
    KEY,
    NAME,
    TEXT,
    THOUGHT,
    VALUE,
    Trials,
)
from engine.models.templates.formats import Answer, Thinking

CLOSING_TAG = re.compile(r"</([\w:|]*(?:think|thought|reasoning)[\w:|]*)>", re.IGNORECASE)
MOST_CLOSING_CHARACTERS = 80


def find_thinking(trials: Trials, source: str) -> Thinking | None:
    answering, calling = trials.reply(TEXT, THOUGHT), trials.reply("", THOUGHT, {KEY: VALUE})
    shown = [text.partition(THOUGHT) for text in (answering, calling) if THOUGHT in text]
    if not shown:  # it strips thinking from the history, and so must name the tag
        tag = CLOSING_TAG.search(source)
        return tag and Thinking(f"<{tag[1]}>", tag[0], is_certain=False)
    head = shown[0][0]
    afters = [_up_to_text(after) for *_, after in shown]
    closing = shared_start(*afters) if len(afters) > 1 else ""
    if not closing.strip():
        closing = _first_marker(afters[0])
    turn_start = shared_start(head, trials.reply(TEXT), trials.reply("", "", {KEY: VALUE}))
    _, is_begun, unshown = trials.prompt(thinks=True).partition(head)
    if turn_start.strip() != head.strip():
        opening = head.removeprefix(turn_start)
    elif is_begun and unshown.strip() and closing.strip() not in unshown:
        opening = unshown  # the generation prompt has it, and the history leaves it out
    else:  # it writes an empty thought where there is none
        opening = _mirror_of(closing, head)
    if not (opening.strip() and closing.strip()):
        return None
    nothing = rf"{re.escape(opening.strip())}\s*{re.escape(closing.strip())}"
    empty = re.search(nothing, trials.prompt(thinks=False))
    padding = closing.removeprefix(closing.rstrip())
    return Thinking(opening, closing, empty=empty[0] + padding if empty else "")


def find_answer(trials: Trials, thinking: Thinking | None) -> tuple[Answer, str]:
    """Also returns what stands before a reply's calls and is no part of them."""
    answering, calling = trials.reply(TEXT), trials.reply("", "", {KEY: VALUE})
    if TEXT not in answering or VALUE not in calling:
        return Answer(), ""
    head, _, ending = answering.partition(TEXT)
    starts = (head, trials.prompt(thinks=False), _up_to_text(calling))
    head, prompt, call_head = (without(thinking, text) for text in starts)
    turn_start = shared_start(head, call_head)
    lead = turn_start.removeprefix(prompt) if turn_start.startswith(prompt) else ""
    thought_end = thinking.closing if thinking else ""
    opening, before_calls = head.removeprefix(turn_start), ""
    if opening.strip():
        both = trials.reply(TEXT, "", {KEY: VALUE}).partition(TEXT)[2]
        before_calls = _up_to_text(both).removesuffix(call_head.removeprefix(turn_start).lstrip())
        if not before_calls and shared_end(thought_end, turn_start).strip():
            before_calls = thought_end  # each part of the reply is a message of its own
    else:  # the last marker is the token that ends the turn, which is never shown
        ending = re.sub(rf"(?s)({MARKER})[^<\[]*$", "", ending)
    is_marked = re.match(rf"\s*({MARKER})", ending) and len(ending) <= MOST_CLOSING_CHARACTERS
    texts = (lead * (lead != thought_end), opening, ending * bool(is_marked), before_calls)
    return Answer(*(text if text.strip() else "" for text in texts)), turn_start


def without(thinking: Thinking | None, text: str) -> str:
    """`text` with no empty thought at its end, whole or begun."""
    if thinking is None:
        return text
    opening, closing = (re.escape(m.strip()) for m in (thinking.opening, thinking.closing))
    return re.sub(rf"\s*{opening}\s*({closing}|$)\s*", "", text)


def _up_to_text(rendered: str) -> str:
    return re.split(f"{TEXT}|{NAME}|{CALL_ID}", rendered)[0]


def _first_marker(text: str) -> str:
    found = re.match(rf"\s*({MARKER})\s*", text)
    return found[0] if found else text


def _mirror_of(closing: str, head: str) -> str:
    """The marker that ends `head`, or a marked word of `closing` such as `<|open|>think<|sep|>`."""
    named = "|".join(re.findall(r"\w+", re.sub(MARKER, " ", closing))) or "(?!)"
    found = re.search(rf"((?:{MARKER})(?:{named}))?(?:{MARKER})\s*$", head)
    return found[0] if found else ""
