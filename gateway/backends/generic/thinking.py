"""Ollama and vLLM have their own words for a model's thinking."""

from engine.protocol.errors import Json
from gateway.request import calls
from gateway.request.calls import Call

# These read `chat_template_kwargs` as llama-server does, and may refuse the effort `none`.
TAKE_TEMPLATE_KWARGS = ("vllm", "sglang")


def request_fields(call: Call, vendor: str) -> Json:
    if call.path != calls.CHAT:
        return {}
    fields: Json = {"messages": [*map(_with_reasoning, call.body["messages"])]}
    match call.body:
        case {"chat_template_kwargs": {"enable_thinking": False}}:
            if vendor not in TAKE_TEMPLATE_KWARGS:
                fields["reasoning_effort"] = "none"
    return fields


def rename_in_reply(result: Json) -> None:
    """`reasoning` stays too, for clients that were written for such a server."""
    choices = result.get("choices")
    for choice in choices if isinstance(choices, list) else ():
        match choice:
            case {"delta": dict(said)} | {"message": dict(said)}:
                if isinstance(said.get("reasoning"), str) and not said.get("reasoning_content"):
                    said["reasoning_content"] = said["reasoning"]


def _with_reasoning(message: Json) -> Json:
    thought = message.get("reasoning_content")
    return {"reasoning": thought} | message if thought else message
