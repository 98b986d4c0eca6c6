"""The grammars that enforce a request's tools, `tool_choice` and `response_format`."""

import re
from collections.abc import Callable, Mapping

from engine.chat import relaxing, schemas
from engine.chat.calls import around_arguments
from engine.chat.formats import ToolFormat, steps
from engine.chat.lark import Lark
from engine.chat.reply import ReplyShape, Start
from engine.protocol.errors import Json, invalid

GAP = r"/ |\n{1,2}/?"
PLACEHOLDERS = {"$id": "/[a-zA-Z0-9_-]{1,40}/", "$index": "/[0-9]{1,4}/"}


def json_grammar(schema: Json) -> str:
    """JSON that follows `schema`, and nothing else. An empty schema means any object."""
    try:
        schemas.within_limits(schema)
    except ValueError as error:
        raise invalid("json_schema", str(error)) from None
    return _written({}, lambda lark: lark.json(schema))


def call_grammar(shape: ReplyShape, spec: ToolFormat, tokens: Mapping[str, int]) -> str:
    """One call, for a reply that is free until it begins one."""

    def start(lark: Lark) -> str:
        return (
            f"({lark.marker(spec.begin)} | {lark.marker(spec.between)}) {_call(lark, shape, spec)}"
        )

    return _written(tokens, start)


def reply_grammar(shape: ReplyShape, tokens: Mapping[str, int]) -> str:
    """Free thinking, where the model has any, and then only calls or an answer in the schema."""
    return _written(tokens, lambda lark: _reply(lark, shape))


def _written(tokens: Mapping[str, int], start: Callable[[Lark], str]) -> str:
    """Schemas are looked at one by one only if they do not compile as they are."""
    exact, relaxed = Lark(tokens), Lark(tokens, relaxes=True)
    grammar = exact.grammar(start(exact))
    return grammar if relaxing.compiles(grammar) else relaxed.grammar(start(relaxed))


def _reply(lark: Lark, shape: ReplyShape) -> str:
    answer, is_begun = shape.answer, shape.start is not Start.MAY_THINK
    gap = '" "?' if answer.opening else GAP
    thinking = shape.thinking if shape.start is not Start.ANSWERING else None
    endings = []
    if spec := shape.calls:
        call = _call(lark, shape, spec)
        more = f"({lark.marker(spec.between)} {call})*" * (spec.parallel and shape.parallel_calls)
        end = '"\\n"?'  # the reply may stop before any of its markers, one of which ends the turn
        for marker in reversed(re.split(r"(?<=>)(?=<)|(?<=\s)(?=\S)", spec.end)):
            end = f"({lark.marker(marker)} {end})?"
        endings.append(f"{gap} {lark.marker(spec.begin)} {call} {more} {end}")
    if shape.answer_schema is not None and not shape.must_call:
        lead = gap * bool(thinking) + f" ({lark.marker(answer.opening)}){'?' * (not thinking)}"
        endings.append(f"{lead} {lark.json(shape.answer_schema)}")
    thought = ""
    if thinking:
        thought = lark.text_until(thinking.closing.strip())
        if shape.start is Start.MAY_THINK:
            opening, closing = (
                lark.marker(m.strip()) for m in (thinking.opening, thinking.closing)
            )
            thought = f"({gap} {opening} {thought} | {closing})?"
    return f"({lark.marker(answer.lead)}){'?' * is_begun} {thought} {lark.either(endings)}"


def _call(lark: Lark, shape: ReplyShape, spec: ToolFormat) -> str:
    options, around = [], around_arguments(spec)
    for name, schema in shape.tools.items():
        arguments = lark.rule(spec.arguments.rule(lark, schema, around))
        parts = PLACEHOLDERS | {"$name": lark.text(name), "$arguments": arguments}
        for spelling in spec.spellings:
            options.append(" ".join(parts.get(s) or lark.marker(s) for s in steps(spelling)))
    return lark.either(options)
