"""The grammars that enforce a request's tools, `tool_choice` and `response_format`."""

from collections.abc import Callable, Mapping

from engine.chat import relaxing
from engine.chat.lark import Lark
from engine.models.templates import schemas
from engine.models.templates.calls import call_rule
from engine.models.templates.formats import ToolFormat
from engine.models.templates.reply import ReplyShape
from engine.protocol.errors import Json, invalid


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
        call = call_rule(lark, spec, shape.tools)
        return f"({lark.marker(spec.begin)} | {lark.marker(spec.between)}) {call}"

    return _written(tokens, start)


def reply_grammar(shape: ReplyShape, tokens: Mapping[str, int]) -> str:
    return _written(tokens, shape.forced_rule)


def _written(tokens: Mapping[str, int], start: Callable[[Lark], str]) -> str:
    """Schemas are looked at one by one only if they do not compile as they are."""
    exact, relaxed = Lark(tokens), Lark(tokens, relaxes=True)
    grammar = exact.grammar(start(exact))
    return grammar if relaxing.compiles(grammar) else relaxed.grammar(start(relaxed))
