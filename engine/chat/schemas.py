"""Questions about a client's JSON Schema. Any part of one may be missing or of the wrong type."""

from collections.abc import Iterator
from typing import Any

import orjson

from engine.chat import limits
from engine.protocol.errors import Json

TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
# A wider union, or a reference to itself, is taken to allow anything.
MAX_UNION_STEPS = 256


def is_too_deep(value: Json) -> bool:
    return any(depth > limits.MAX_JSON_DEPTH for depth, _ in enumerate(_levels(value), 1))


def _levels(value: Json) -> Iterator[list[Any]]:
    """The objects and arrays at each depth."""
    level: list[Any] = [value]
    while level:
        yield level
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for nodes in children for child in nodes if isinstance(child, (dict, list))]


def within_limits(schema: Json) -> Json:
    """Raises ValueError, as a pydantic validator does."""
    if is_too_deep(schema):
        raise ValueError(f"the schema is nested more than {limits.MAX_JSON_DEPTH} levels deep")
    try:
        size = len(orjson.dumps(schema))
    except orjson.JSONEncodeError as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None
    if size > limits.MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema is larger than {limits.MAX_SCHEMA_BYTES} bytes")
    widths = (len(keyword(node, "properties", dict)) for level in _levels(schema) for node in level)
    if max(widths) > limits.MAX_SCHEMA_PROPERTIES:
        raise ValueError(f"an object has more than {limits.MAX_SCHEMA_PROPERTIES} properties")
    return schema


def keyword(schema: Any, name: str, kind: type) -> Any:
    """The keyword's value, or an empty `kind` where there is no usable one."""
    value = schema.get(name) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def count(schema: Any, name: str) -> int | None:
    """A bound on a length. Generated schemas say "no bound" with a number too big for a grammar."""
    value = schema.get(name) if isinstance(schema, dict) else None
    return value if type(value) is int and 0 <= value < 2**31 else None


def alternatives(schema: Any, root: Json) -> list[Json]:
    """`schema` as a choice of plain schemas, each with one `type` and no reference or union."""
    plain: list[Json] = []
    pending = [schema]
    for _ in range(MAX_UNION_STEPS):
        node = pending.pop()
        if reference := keyword(node, "$ref", str):
            pending.append(_follow(reference, root))
        elif members := keyword(node, "anyOf", list) or keyword(node, "oneOf", list):
            pending += members[:MAX_UNION_STEPS]
        elif len(members := keyword(node, "allOf", list)) == 1:
            pending += members
        else:
            plain += _by_type(node if isinstance(node, dict) else {})
        if not pending:
            return plain or _by_type({})
    return _by_type({})


def constants(plain: Json) -> list[Any]:
    """The only values that a plain schema allows, if they can be listed."""
    listable: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return list(keyword(plain, "enum", list) or listable.get(plain["type"], []))


def members(schema: Json) -> list[tuple[str, Any, bool]]:
    """An object's properties in order: the name, the schema, and whether it is required."""
    required = dict.fromkeys(n for n in keyword(schema, "required", list) if isinstance(n, str))
    properties = keyword(schema, "properties", dict)
    return [(name, properties.get(name), name in required) for name in properties | required]


def standalone(part: Json, root: Json) -> Json:
    """A part of `root`, with the definitions that it may refer to."""
    if b'"$ref"' not in orjson.dumps(part):
        return part
    return part | {name: root[name] for name in ("$defs", "definitions") if name in root}


def closed(schema: Json) -> Json:
    """Forbid unlisted keys in objects that list theirs, as llama.cpp does.

    The standard allows them by default, and a weak model then invents keys without end.
    """
    if b'"allOf"' in orjson.dumps(schema):
        return schema  # two closed objects have nothing in common
    return _closed(schema) if schema else {"type": "object"}


def _closed(node: Json) -> Json:
    def close(child: Any) -> Any:
        if isinstance(child, list):
            return list(map(close, child))
        return _closed(child) if isinstance(child, dict) else child

    properties = keyword(node, "properties", dict)
    if properties and node.keys() & {"anyOf", "oneOf", "$ref", "minProperties"}:
        return node
    result = dict(node)
    if not node.keys() & {"type", "const", "enum", "$ref"} and (implied := _implied_type(node)):
        result["type"] = implied
    for name in node.keys() & {"items", "prefixItems", "anyOf", "oneOf", "additionalProperties"}:
        result[name] = close(node[name])
    for name in ("properties", "$defs", "definitions"):
        if children := keyword(node, name, dict):
            result[name] = {key: close(child) for key, child in children.items()}
    if properties and len(members(node)) == len(properties):
        result.setdefault("additionalProperties", False)
    return result


def _by_type(node: Json) -> list[Json]:
    if values := [node["const"]] if "const" in node else keyword(node, "enum", list):
        return [
            {"type": name, "enum": matching}
            for kind, name in TYPE_NAMES.items()
            if (matching := [value for value in values if type(value) is kind])
        ]
    declared = keyword(node, "type", list) or [node.get("type", _implied_type(node))]
    names = [name for name in TYPE_NAMES.values() if name in declared]
    return [node | {"type": name} for name in names or TYPE_NAMES.values()]


def _implied_type(node: Json) -> str | None:
    """The standard lets such a schema match any other type too, which nobody means."""
    return "object" if "properties" in node else "array" if "items" in node else None


def _follow(reference: str, root: Json) -> Any:
    node: Any = root
    for name in reference.split("/")[1:]:
        node = keyword(node, name.replace("~1", "/").replace("~0", "~"), dict)
    return node
