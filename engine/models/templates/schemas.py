"""Questions about a client's JSON Schema. Any part of one may be missing or of the wrong type."""

from collections.abc import Callable, Iterator
from typing import Any

import orjson
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from engine.models.templates import limits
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
COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
PLACE_KEYWORDS = {"$id", "$anchor", "$schema", "$defs", "definitions"}
HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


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


def bounds(schema: Json | None, measure: str) -> tuple[int, int | None]:
    """The least and the most `Length` or `Items`. Bounds that contradict each other are dropped.

    Generated schemas say "no bound" with a number too big for a grammar.
    """
    given = (keyword(schema, "min" + measure, int), schema and schema.get("max" + measure))
    fewest, most = (n if type(n) is int and 0 <= n < 2**31 else None for n in given)
    return (fewest or 0, most) if most is None or (fewest or 0) <= most else (0, None)


def alternatives(schema: Any, root: Json) -> list[Json]:
    """`schema` as a choice of plain schemas, each with one `type` and no reference or union."""
    plain: list[Json] = []
    pending: list[tuple[Json, list[Any]]] = [({}, [schema])]  # what is merged, and what is left
    for _ in range(MAX_UNION_STEPS):
        merged, (node, *left) = pending.pop()
        node = node if isinstance(node, dict) else {}
        left += keyword(node, "allOf", list)[:MAX_UNION_STEPS]
        if reference := keyword(node, "$ref", str):
            left.append(resolve(reference, root))
        merged = _merged(merged, {k: v for k, v in node.items() if k not in COMBINERS})
        if options := keyword(node, "anyOf", list) or keyword(node, "oneOf", list):
            pending += [(merged, [one, *left]) for one in reversed(options[:MAX_UNION_STEPS])]
        elif left:
            pending.append((merged, left))
        else:
            plain += _by_type(merged)
        if not pending:
            return plain or _by_type({})
    return _by_type({})


def objects(schema: Json) -> list[Json]:
    """The kinds of object that a tool's arguments may be."""
    found = [option for option in alternatives(schema, schema) if option["type"] == "object"]
    return found or [{"type": "object"}]


def declared(key: str, kinds: list[Json], root: Json) -> list[Json]:
    """The alternatives for the value at `key`, in any of these kinds of object."""
    listed = [p[key] for kind in kinds if key in (p := keyword(kind, "properties", dict))]
    others = [kind.get("additionalProperties") for kind in kinds]
    return [option for schema in listed or others for option in alternatives(schema, root)]


def narrowed(kinds: list[Json], key: str, value: Any, root: Json) -> list[Json]:
    """Without the kinds of object that list the values of `key`, and not this one."""

    def allows(kind: Json) -> bool:
        return any(value in (constants(one) or [value]) for one in declared(key, [kind], root))

    return [*filter(allows, kinds)] or kinds


def resolve(reference: str, root: Json) -> Any:
    """A reference that leads nowhere in `root` allows anything. Nothing is ever fetched."""
    try:
        resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(root))
        return resolver.lookup(reference).contents
    except Exception:  # the library trusts a schema to be well formed
        return {}


def _merged(first: Json, second: Json) -> Json:
    """A schema for what both allow, as far as its keys and their types go."""
    merged = first | second
    ours, theirs = (keyword(one, "properties", dict) for one in (first, second))
    if ours and theirs:
        both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours.keys() & theirs.keys()}
        merged["properties"] = ours | theirs | both
    if required := keyword(first, "required", list):
        merged["required"] = required + keyword(second, "required", list)
    return merged


def constants(plain: Json) -> list[Any]:
    """The only values that a plain schema allows, if they can be listed."""
    listable: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    return list(keyword(plain, "enum", list) or listable.get(plain["type"], []))


def members(schema: Json) -> list[tuple[str, Any, bool]]:
    """An object's properties in order: the name, the schema, and whether it is required."""
    required = dict.fromkeys(n for n in keyword(schema, "required", list) if isinstance(n, str))
    properties = keyword(schema, "properties", dict)
    return [(name, properties.get(name), name in required) for name in properties | required]


def rewritten(schema: Any, change: Callable[[Json], Json]) -> Any:
    """`schema`, with `change` applied to it and to each schema within it."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(change(schema))
    for name in result.keys() & HOLD_SCHEMAS:
        result[name] = rewritten(result[name], change)
    for name in result.keys() & NAME_SCHEMAS:
        result[name] = {k: rewritten(v, change) for k, v in keyword(result, name, dict).items()}
    return result


def standalone(part: Json, root: Json) -> Json:
    """A part of `root`, with copies of all that it refers to."""
    numbers: dict[str, int] = {}

    def renumber(node: Json) -> Json:
        node = {name: value for name, value in node.items() if name not in PLACE_KEYWORDS}
        if reference := keyword(node, "$ref", str):
            node["$ref"] = f"#/$defs/{numbers.setdefault(reference, len(numbers))}"
        return node

    result, definitions = rewritten(part, renumber), dict[str, Any]()
    while len(definitions) < len(numbers):
        for reference in list(numbers)[len(definitions) :]:
            definitions[str(numbers[reference])] = rewritten(resolve(reference, root), renumber)
    return dict(result | {"$defs": definitions} if definitions else result)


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
