from llguidance import LLMatcher

from engine.errors import Json


def json_grammar(schema: Json) -> str:
    return LLMatcher.grammar_from_json_schema(schema or {"type": "object"})
