"""Jinja as chat templates expect it, within a budget of time and memory.

Jinja's sandbox stops a template from reaching Python, but not from looping or from filling the
memory. So every loop and macro looks at the clock, and every value that can grow is measured.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import wraps
from typing import Any, ClassVar, NoReturn

from jinja2 import ChainableUndefined, Template, TemplateError, Undefined, nodes, pass_context
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from engine.models.templates import limits
from engine.protocol.errors import Json

DEADLINE = "render deadline"  # not an identifier, so no template can name it
DICT_METHODS = frozenset(dir(dict))
PADDERS = frozenset({"center", "expandtabs", "indent", "ljust", "rjust", "zfill"})
GROWERS = PADDERS | {"format", "join", "replace"}


def compile_template(source: str) -> Template:
    tree = _SANDBOX.parse(source)
    for block in list(tree.find_all((nodes.For, nodes.Macro))):
        assert isinstance(block, nodes.For | nodes.Macro)
        block.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), "in_time")))
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _filtered(assignment.node, "in_size")
    tree.set_lineno(1).set_environment(_SANDBOX)
    return _SANDBOX.from_string(tree)


def render(template: Template, variables: Json) -> str:
    """Variables that are named like a global are left out: they come from a client."""
    allowed = {name: value for name, value in variables.items() if name not in _SANDBOX.globals}
    deadlines = [now + limits.MAX_RENDER_SECONDS for now in (time.monotonic(), time.thread_time())]
    return template.render(allowed | {DEADLINE: deadlines})


def _filtered(value: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None)


@pass_context
def _in_time(context: Context, _: None) -> None:
    """By processor time, which other threads cannot use up. The wall clock is quicker to read."""
    on_wall, on_processor = context.parent[DEADLINE]
    if time.monotonic() > on_wall and time.thread_time() > on_processor:
        raise TemplateError(f"it ran for more than {limits.MAX_RENDER_SECONDS:g} seconds")


def _check_size(size: int) -> None:
    if size > limits.MAX_RENDER_CHARS:
        raise TemplateError(f"it built more than {limits.MAX_RENDER_CHARS} characters of text")


def _in_size(value: Any) -> Any:
    if isinstance(value, (str, list, tuple)):
        _check_size(len(value))
    return value


def _check_growth(name: str, text: str, arguments: list[Any]) -> None:
    """Refuse, before it runs, a string operation that would multiply its input past the budget."""
    match name, arguments:
        case "replace", [str(old), str(new), *_]:
            _check_size(text.count(old) * len(new))
        case "join", [list(items)]:
            _check_size(len(items) * len(text) + sum(len(str(item)) for item in items))
        case "format", _:
            widths = re.findall(r"(?:%|\{\w*:)[^\w\s]{0,3}(\d+)", text)
            _check_size(sum(map(int, widths)))
        case _, [int(width), *_] if name in PADDERS:
            _check_size(width * (1 + text.count("\n") + text.count("\t")))


def _guarded(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """The filter `original`, checked like the string method of the same name."""
    first = 1 if hasattr(original, "jinja_pass_arg") else 0  # some filters take a context first

    @wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        value, *rest = args[first:]
        if name == "join":
            value = list(value)
            _check_growth(name, str(rest[0]) if rest else "", [value])
        else:
            _check_growth(name, str(value), [*rest, *kwargs.values()])
        return original(*args[:first], value, *rest, **kwargs)

    return guarded


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    if isinstance(value, Iterator):  # from `map` or `select`, which give llama.cpp a list
        value = list(value)
    if isinstance(indent, int):
        _check_size(indent * len(json.dumps(value)))
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the text that training learns from. Here it only renders."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=extensions,
            undefined=ChainableUndefined,  # as in llama.cpp, whose templates rely on it
        )
        for name in GROWERS & self.filters.keys():
            self.filters[name] = _guarded(name, self.filters[name])
        self.filters.update(tojson=_tojson, from_json=json.loads)
        self.filters.update(in_time=_in_time, in_size=_in_size)
        del self.globals["lipsum"]
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Joins the output of the template, and of each macro."""
        kept, size = [], 0
        for piece in pieces:
            size += len(piece)
            _check_size(size)
            kept.append(piece)
        return "".join(kept)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Short cuts for plain data. The general check would take most of the rendering time."""
        kind = type(obj)
        if kind is dict and attribute not in DICT_METHODS:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind is Namespace or kind is LoopContext) and attribute[0] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        return Undefined(f"the attribute {attribute!r} is unsafe")

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """A template is given copies, so it may keep a list as a queue."""
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = [_in_size(value) for value in (*args, *kwargs.values())]
        # The sandbox hands out `str.format` in a wrapper.
        method = getattr(function, "__wrapped__", function)
        if isinstance(text := getattr(method, "__self__", None), str):
            _check_growth(method.__name__, text, arguments)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match left, operator, right:
            case (str(), "+", str()):
                return left + right
            case (str(), "+", int() | float()):
                return f"{left}{right}"  # llama.cpp allows it, and gpt-oss's template needs it
            case (str() | list() | tuple(), "*", int()):
                _check_size(len(left) * right)
            case (int(), "*", str() | list() | tuple()):
                _check_size(left * len(right))
            case (str(), "%", _):
                _check_growth("format", left, [])
            case (int(), "*" | "**", int()) if operator == "**" or left.bit_length() > 64:
                # Arithmetic on huge integers cannot be interrupted. Floats overflow at once.
                self.binop_table[operator](float(left), float(right))
        return super().call_binop(context, operator, left, right)


_SANDBOX = _Sandbox()
