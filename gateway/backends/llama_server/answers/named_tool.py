"""llama-server takes a `tool_choice` that names a tool for "auto", so the call is forced otherwise.

Either way the template is shown every tool, and the prompt is the one that "auto" has cached.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import orjson

from engine.protocol.call_ids import new_call_id
from engine.protocol.errors import Json, RequestError, invalid
from gateway.request.calls import Post

NO_PARAMETERS = {"type": "object", "properties": {}}
BEFORE_ARGUMENTS = re.compile(r'"arguments"\s*:\s*(?=\S)')
TRIAL_CHAT = {
    "messages": [{"role": "user", "content": "a"}],
    "tools": [{"type": "function", "function": {"name": "a", "parameters": NO_PARAMETERS}}],
}


@dataclass(frozen=True)
class NamedTool:
    name: str
    fields: Json
    """What the server is told on top of the request."""
    is_written_as_json: bool

    @classmethod
    def of(cls, body: Json, *, follows_schemas: bool) -> "NamedTool | None":
        match body.get("tool_choice"):
            case {"function": {"name": str(name)}}:
                functions = _functions(body)
            case dict():
                raise invalid("tool_choice", 'expected "auto", "none", "required" or a function')
            case _:
                return None
        if not (function := next((f for f in functions if f["name"] == name), None)):
            raise invalid("tool_choice", "it asks for a tool that is not in `tools`")
        as_json = follows_schemas and not ends_in_prefill(body)  # which would have to match too
        fields = _as_json_answer(function) if as_json else _as_only_tool(function, functions, body)
        return cls(name, fields, as_json)


def ends_in_prefill(body: Json) -> bool:
    return bool(body["messages"][-1].get("role") == "assistant")


async def follows_schemas(post: Post) -> bool:
    """On some templates the server ignores an answer's schema, or writes it into the prompt."""

    async def prompt(fields: Json) -> str | None:
        try:
            return str((await post("/apply-template", TRIAL_CHAT | fields))["prompt"])
        except RequestError:
            return None

    plain = await prompt({})
    sound = await prompt(_as_json_answer({"name": "a", "parameters": {}}))
    broken = await prompt(_as_json_answer({"name": "a", "parameters": {"type": "unheard of"}}))
    return plain is not None and sound == plain and broken is None


class JsonToCall:
    """Words the streamed answer `{"name": ..., "arguments": {...}}` as the call that it is."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._held = defaultdict[int, str](str)
        self._begun: set[int] = set()

    def edit(self, choice: Json) -> None:
        index, delta = choice["index"], choice["delta"]
        if delta.get("content") and (call := self._call(index, delta.pop("content"))):
            delta["tool_calls"] = [{"index": 0} | call]
        if choice["finish_reason"] == "stop" and index in self._begun:
            choice["finish_reason"] = "tool_calls"

    def _call(self, index: int, text: str) -> Json | None:
        self._held[index] += text
        if index in self._begun:
            arguments = self._take_arguments(index)
            return {"function": {"arguments": arguments}} if arguments else None
        if not (opening := BEFORE_ARGUMENTS.search(self._held[index])):
            return None
        self._begun.add(index)
        self._held[index] = self._held[index][opening.end() :]
        function = {"name": self._name, "arguments": self._take_arguments(index)}
        return {"id": new_call_id(), "type": "function", "function": function}

    def _take_arguments(self, index: int) -> str:
        """A brace at the end may be the one that closes the answer."""
        text = self._held[index]
        sure = text.rstrip().removesuffix("}").rstrip()
        self._held[index] = text[len(sure) :]
        return sure


def _as_json_answer(function: Json) -> Json:
    """The model writes the name too, so that it knows whose arguments follow."""
    parameters = orjson.dumps({"type": "object"} | (function["parameters"] or NO_PARAMETERS))
    moved = orjson.loads(parameters.replace(b'"$ref":"#', b'"$ref":"#/properties/arguments'))
    schema = {
        "type": "object",
        "properties": {"name": {"const": function["name"]}, "arguments": moved},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }
    return {"tool_choice": "none", "response_format": None, "json_schema": schema}


def _as_only_tool(function: Json, functions: list[Json], body: Json) -> Json:
    """The grammar is made from `tools`, while the template's own variable wins in the prompt.

    The model may talk before it calls, as it may with "required".
    """
    variables = body.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise invalid("chat_template_kwargs", "must be an object")
    shown = [{"type": "function", "function": each} for each in functions]
    return {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"tools": shown} | variables,
    }


def _functions(body: Json) -> list[Json]:
    """With the keys, and in the order, that llama-server shows a template."""
    tools, functions = body.get("tools"), []
    for tool in tools if isinstance(tools, list) else ():
        match tool:
            case {"function": {"name": str(name), **rest}} if isinstance(
                parameters := rest.get("parameters") or {}, dict
            ):
                description = rest.get("description") or ""
                functions.append(
                    {"name": name, "description": description, "parameters": parameters}
                )
            case _:
                raise invalid("tools", "each needs a function with a name and a schema")
    return functions
