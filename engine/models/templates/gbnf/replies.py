"""The grammar of a whole reply that may call tools. It allows what the engine's grammars do."""

from engine.models.templates.calls import call_rule, end_rule
from engine.models.templates.formats import ToolFormat, steps
from engine.models.templates.gbnf.writer import MENTION, START, Gbnf
from engine.models.templates.reply import ReplyShape, Start


def reply_grammar(shape: ReplyShape, longest_thought: int | None = None) -> str:
    """`longest_thought` is in characters. Raises RequestError if the grammar is too large."""
    assert shape.calls
    gbnf, spec, thinking = Gbnf(), shape.calls, shape.thinking
    opening = thinking.opening.strip() if thinking else ""
    closing = thinking.closing.strip() if thinking else ""
    is_bounded = closing and longest_thought is not None
    bounded = gbnf.long_text_until(closing, longest_thought or 0) if is_bounded else ""
    if shape.must_call:
        return gbnf.grammar(shape.forced_rule(gbnf, bounded))

    prose, thought = gbnf.declare(), gbnf.declare()
    calls = _calls(gbnf, shape, spec, prose)
    if spec.triggers:
        sequels, answer = _triggers(gbnf, shape, spec, calls), prose
        first = gbnf.free_text(sequels | {START + opening: thought}) if opening else prose
    else:  # each part of the reply has a header, which says what it is
        parts = [calls, f"{gbnf.text(shape.answer.opening)} {prose}"]
        answer = gbnf.either(parts + [f"{gbnf.text(opening)} {thought}"] * bool(opening))
        sequels = {shape.answer.before_calls: answer}
        first = f"{gbnf.text(shape.answer.lead)} {answer}"
    gbnf.define(prose, gbnf.free_text(sequels))
    if closing:
        gbnf.define(
            thought, f"{bounded} {answer}" if bounded else gbnf.free_text({closing: answer})
        )
    starts = {Start.MAY_THINK: first, Start.THINKING: thought, Start.ANSWERING: prose}
    return gbnf.grammar(starts[shape.start])


def _calls(gbnf: Gbnf, shape: ReplyShape, spec: ToolFormat, prose: str) -> str:
    """From the end of the first call's opening to the end of the reply."""
    opening = steps(spec.call)[0]
    call = call_rule(gbnf, spec, shape.tools, begun=opening)
    if spec.triggers and not spec.begin:  # so the next call begins as the first did
        return f"{call} {prose}"
    more = gbnf.repeat(f"{gbnf.text(spec.between + opening)} {call}", 0, None)
    after = [f"{gbnf.text(spec.end)} {prose}"] * bool(spec.end.strip())
    return f"{call} {more} {gbnf.either([end_rule(gbnf, spec), *after])}"


def _triggers(gbnf: Gbnf, shape: ReplyShape, spec: ToolFormat, calls: str) -> dict[str, str | None]:
    """A marker that prose only mentions forces no call, unless all of the opening follows it."""
    whole = spec.begin + steps(spec.call)[0]

    def rest_after(word: str) -> str:
        return f"{gbnf.text(whole.partition(word)[2])} {calls}"

    markers = spec.sure_triggers(shape.answer)
    sequels: dict[str, str | None] = {MENTION + marker: None for marker in markers}
    sequels |= {word: rest_after(word) for word in (*markers, whole.rstrip())}
    return sequels | {MENTION + whole.rstrip(): rest_after(whole.rstrip())}
