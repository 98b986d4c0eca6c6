"""Questions about a client's JSON Schema. Any part of one may be missing or of the wrong type."""

from typing import Any

import orjson

from engine.chat import limits
from engine.errors import Json

TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}


def within_limits(schema: Json) -> Json:
    """Raises ValueError, as a pydantic validator does."""
    level: list[Any] = [schema]
    for _ in range(limits.MAX_SCHEMA_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for nodes in children for child in nodes if isinstance(child, (dict, list))]
        if not level:
            break
    else:
        raise ValueError(f"the schema is nested more than {limits.MAX_SCHEMA_DEPTH} levels deep")
    try:
        size = len(orjson.dumps(schema))
    except orjson.JSONEncodeError as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None
    if size > limits.MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema is larger than {limits.MAX_SCHEMA_BYTES} bytes")
    return schema


def keyword(schema: Any, name: str, kind: type) -> Any:
    """The keyword's value, or an empty `kind` where there is no usable one."""
    value = schema.get(name) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def alternatives(schema: Any, root: Json) -> list[Json]:
    """`schema` as a choice of plain schemas, with no reference or union and at most one `type`."""
    plain: list[Json] = []
    pending, followed = [schema], set()
    while pending:
        node = pending.pop()
        if reference := keyword(node, "$ref", str):
            if reference not in followed:
                followed.add(reference)
                pending.append(_follow(reference, root))
        elif members := keyword(node, "anyOf", list) or keyword(node, "oneOf", list):
            pending += members
        elif len(members := keyword(node, "allOf", list)) == 1:
            pending += members
        elif kinds := keyword(node, "type", list):
            plain += [node | {"type": kind} for kind in TYPE_NAMES.values() if kind in kinds]
        else:
            plain.append(node if isinstance(node, dict) else {})
    return plain or [{}]


def constants(schema: Json) -> list[Any]:
    """The only values that a plain schema allows, if it lists them."""
    return [schema["const"]] if "const" in schema else list(keyword(schema, "enum", list))


def types(schema: Any, root: Json) -> set[str]:
    """The names of the JSON types that `schema` allows."""
    names: set[str] = set()
    for option in alternatives(schema, root):
        if kind := keyword(option, "type", str):
            names.add(kind)
        else:
            names |= {TYPE_NAMES[type(c)] for c in constants(option)} or set(TYPE_NAMES.values())
    return names | {"integer"} if "number" in names else names


def _follow(reference: str, root: Json) -> Any:
    node: Any = root
    for name in reference.split("/")[1:]:
        node = keyword(node, name.replace("~1", "/").replace("~0", "~"), dict)
    return node
