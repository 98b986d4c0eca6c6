"""Drops what no grammar can express from a schema, and keeps the rest."""

import json
import re

from llguidance import LLMatcher

from engine.chat.constraints import PARSER_LIMITS
from engine.models.templates import schemas
from engine.protocol.errors import Json

JSON_OPTIONS = {
    # Room to indent, but too little for a weak model to fill its reply with whitespace.
    "whitespace_pattern": r" |\n[ \t]{0,20}",
    # Generated schemas are full of keywords that no grammar can express, such as `uniqueItems`.
    "lenient": True,
    "coerce_one_of": True,
}
STRUCTURE = {"type", "properties", "required", "items", "enum", "const", "anyOf", "$ref", "$defs"}


def compiles(grammar: str) -> bool:
    is_error, _ = LLMatcher.validate_grammar_with_warnings(grammar, limits=PARSER_LIMITS)
    return not is_error


def as_rule(schema: Json) -> str:
    return f"%json {json.dumps(schemas.closed(schema) | {'x-guidance': JSON_OPTIONS})}"


def expressible(schema: Json, *, may_drop_anything: bool) -> Json:
    """The nearest schema that compiles. Without `may_drop_anything`, only patterns are dropped."""
    for change in (dict, _without_odd_patterns, _without_bad_keywords, _structure):
        relaxed: Json = schemas.rewritten(schema, change)
        if _is_expressible(relaxed) or (change is _without_odd_patterns and not may_drop_anything):
            return relaxed
    is_typed = schema.get("type") in schemas.TYPE_NAMES.values()
    return {"type": schema["type"]} if is_typed else {}


def as_lexeme(pattern: str) -> str:
    """A schema's `pattern` for raw text. Empty unless it is anchored, and can be expressed."""
    if not re.fullmatch(r"\^[^|]*\$|\^\([^()]*\)\$", pattern):
        return ""
    lexeme = "/" + re.sub(r"(\\.)|/", lambda found: found[1] or r"\/", pattern[1:-1]) + "/"
    return lexeme if compiles(f"start: TEXT\nTEXT: {lexeme}") else ""


def _is_expressible(schema: Json) -> bool:
    return compiles(f"start: {as_rule(schema)}")


def _without_odd_patterns(node: Json) -> Json:
    """Look-arounds and back-references, that is. A pattern that is simply broken stays."""
    pattern = schemas.keyword(node, "pattern", str)
    is_odd = re.search(r"\(\?<?[=!]|\\[1-9bBk]", pattern)
    if is_odd and not _is_expressible({"type": "string", "pattern": pattern}):
        return {name: value for name, value in node.items() if name != "pattern"}
    return node


def _without_bad_keywords(node: Json) -> Json:
    """Each schema is judged without those within it, so that one fault relaxes only its own."""
    nested = schemas.HOLD_SCHEMAS | schemas.NAME_SCHEMAS | {"$ref", "required"}
    own = {name: value for name, value in node.items() if name not in nested}
    if _is_expressible(own):
        return node
    bare = {name: value for name, value in own.items() if name in STRUCTURE}
    return {k: v for k, v in node.items() if k in nested} | (bare if _is_expressible(bare) else {})


def _structure(node: Json) -> Json:
    kept = _without_bad_keywords(node)
    union = {"anyOf": kept["oneOf"]} if "oneOf" in kept else {}
    return {name: value for name, value in kept.items() if name in STRUCTURE} | union
