"""Turns a request into a template's variables, in the shape that llama-server gives them.

Fields that a template has no use for, such as `cache_control`, are left out. Clients move them
from turn to turn, and a template that prints a whole tool would break the prefix each time.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import orjson

from engine.models.templates import schemas
from engine.models.templates.arguments.plain_json import JsonArguments
from engine.models.templates.arguments.pythonic import PythonArguments
from engine.models.templates.request import ChatRequest, Function, Message, ToolCall
from engine.models.templates.template import ChatTemplate
from engine.protocol.call_ids import short_call_id
from engine.protocol.errors import Json

OURS = frozenset({"messages", "tools", "add_generation_prompt"})
THINKING_DROPPERS = ("clear_thinking", "drop_thinking", "truncate_history_thinking")


def template_variables(
    template: ChatTemplate, request: ChatRequest, messages: Sequence[Message]
) -> Json:
    now, effort = datetime.now(), request.reasoning_effort
    variables: Json = {
        "date_string": now.strftime("%d %b %Y"),
        "datetime": now.strftime("%b %d %Y"),
        "enable_thinking": template.thinking is not None and effort != "none",
    }
    # Thinking that stays in the history keeps the prefix whole. Templates name the switch freely.
    keeps = request.chat_template_kwargs.get("preserve_reasoning") is not False
    variables["preserve_thinking"] = keeps
    variables |= dict.fromkeys(THINKING_DROPPERS, not keeps)
    variables |= {k: v for k, v in request.chat_template_kwargs.items() if k not in OURS}
    if effort not in ("", "none"):
        variables["reasoning_effort"] = effort
    if functions := [_function(tool.function) for tool in request.tools]:
        variables["tools"] = [{"type": "function", "function": each} for each in functions]
        if template.tool_format and not template.lists_tools:
            messages = _with_tool_list(messages, functions)
    if template.lacks_system_role:
        messages = _system_as_user(messages)
    variables["messages"] = [_message(template, message) for message in messages]
    return variables


def _function(function: Function) -> Json:
    parameters = function.parameters or {}
    return {"name": function.name, "description": function.description, "parameters": parameters}


def _with_tool_list(messages: Sequence[Message], functions: list[Json]) -> Sequence[Message]:
    """DeepSeek's older templates write calls, but leave it to the caller to describe the tools."""
    lines = [json.dumps(function, ensure_ascii=False) for function in functions]
    listing = "\n".join(["## Tools", "You can call these tools:", *lines])
    match messages:
        case [Message(role="system") as system, *rest]:
            return [Message(role="system", content=f"{system.content}\n\n{listing}"), *rest]
    return [Message(role="system", content=listing), *messages]


def _system_as_user(messages: Sequence[Message]) -> Sequence[Message]:
    match messages:
        case [Message(role="system") as system, Message(role="user") as user, *rest]:
            return [Message(role="user", content=f"{system.content}\n{user.content}"), *rest]
    return messages


def _message(template: ChatTemplate, message: Message) -> Json:
    parts = [{"type": "text", "text": message.content}]
    content = parts if template.needs_parts else message.content
    result: Json = {"role": message.role, "content": content}
    if message.role == "assistant":
        calls = [_call(template, call) for call in message.tool_calls or ()]
        result = template.style.message(content, message.reasoning_content, calls)
        if (
            calls
            and "thinking" in result
            and template.tool_format
            and template.tool_format.has_channels
        ):
            del result["content"]  # the template refuses to have both before a call
    if message.name:
        result["name"] = message.name
    if message.tool_call_id:
        result["tool_call_id"] = _call_id(template, message.tool_call_id)
    return result


def _call(template: ChatTemplate, call: ToolCall) -> Json:
    arguments = _arguments(template, call.function.arguments or "{}")
    if template.tool_format and isinstance(
        syntax := template.tool_format.arguments, PythonArguments
    ):
        arguments = syntax.escaped(arguments)
    identity = {"id": _call_id(template, call.id)} if call.id else {}
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function, **identity}


def _arguments(template: ChatTemplate, sent: str | Json) -> str | Json:
    if template.style.text_arguments:
        return sent if isinstance(sent, str) else json.dumps(sent, ensure_ascii=False)
    if not isinstance(sent, str):
        return sent
    with suppress(orjson.JSONDecodeError):
        if isinstance(parsed := orjson.loads(sent), dict) and not schemas.is_too_deep(parsed):
            return parsed
    # Arguments that were cut short come back too, and must not end the conversation.
    spec = template.tool_format
    return sent if spec and isinstance(spec.arguments, JsonArguments) else {"arguments": sent}


def _call_id(template: ChatTemplate, sent: str) -> str:
    spec = template.tool_format
    return short_call_id(sent) if spec and "$id" in spec.spellings[0] else sent
