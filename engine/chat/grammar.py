"""The grammar that enforces a request's `tool_choice` and `response_format`."""

from collections.abc import Mapping

from engine.chat import schemas
from engine.chat.formats import ToolFormat, steps
from engine.chat.lark import Lark
from engine.chat.reply import ReplyShape, Start
from engine.chat.request import invalid
from engine.protocol.errors import Json

LINE_BREAKS = r"/\n{1,2}/?"
CALL_ID = "/[a-zA-Z0-9]{9}/"


def json_grammar(schema: Json) -> str:
    """JSON that follows `schema`, and nothing else. An empty schema means any object."""
    try:
        schemas.within_limits(schema)
    except ValueError as error:
        raise invalid("json_schema", str(error)) from None
    lark = Lark({})
    return lark.grammar(lark.json(schema))


def reply_grammar(shape: ReplyShape, tokens: Mapping[str, int]) -> str:
    """Free thinking, where the model has any, and then only calls or an answer in the schema."""
    lark = Lark(tokens)
    gap = "" if shape.has_channels else LINE_BREAKS
    thinking = shape.thinking if shape.start is not Start.ANSWERING else None
    endings = []
    if shape.calls:
        endings.append(f"{gap} {_calls(lark, shape, shape.calls)}")
    if shape.answer_schema is not None and not shape.must_call:
        lead = f"{gap} {lark.marker(thinking.before_answer)}" if thinking else ""
        endings.append(f"{lead} {lark.json(shape.answer_schema)}")
    thought = ""
    if thinking:
        thought = lark.text_until(thinking.closing.strip())
        if shape.start is Start.MAY_THINK:
            thought = f"({gap} {lark.marker(thinking.opening.strip())} {thought})?"
    return lark.grammar(f"{thought} {lark.either(endings)}")


def _calls(lark: Lark, shape: ReplyShape, spec: ToolFormat) -> str:
    options = []
    for name, schema in shape.tools.items():
        arguments = lark.rule(spec.arguments.rule(lark, schema))
        parts = {"$name": lark.text(name), "$id": CALL_ID, "$arguments": arguments}
        for spelling in filter(None, [spec.spelled_call, spec.variant]):
            options.append(" ".join(parts.get(s) or lark.marker(s) for s in steps(spelling)))
    call = lark.either(options)
    more = (
        f"({lark.marker(spec.between)} {call})*" if spec.parallel and shape.parallel_calls else ""
    )
    return f"{lark.marker(spec.begin)} {call} {more} {lark.marker(spec.end)}"
