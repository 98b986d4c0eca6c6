"""Fits the assistant's last message, which the reply continues."""

from typing import NamedTuple

from engine.protocol.errors import Json
from gateway.request.fitting.content import joined, split_prefill


class ThinkingTags(NamedTuple):
    opening: str
    closing: str
    is_opened_by_template: bool


def as_thinking(body: Json, tags: ThinkingTags) -> Json:
    """As content, a prefill with the opening tag would follow a thought that is already closed."""
    prefill = _prefill_of(body)
    if prefill is None or prefill.get("reasoning_content"):
        return body
    text = joined([prefill.get("content")])
    if not isinstance(text, str) or not text.lstrip().startswith(tags.opening):
        return body
    thought, closed, answer = text.lstrip().removeprefix(tags.opening).partition(tags.closing)
    thought, answer = thought.strip("\n") if closed else thought.lstrip("\n"), answer.lstrip("\n")
    if thought or not closed:
        body = _with_thinking(body)
    if not (thought or answer) and (closed or not tags.is_opened_by_template):
        thought = "\n"  # to a backend, an empty thought is no thought
    begun = prefill | {"content": answer, "reasoning_content": thought}
    body = body | {"messages": [*body["messages"][:-1], begun]}
    return _continuing(body, "content" if closed else "reasoning_content")


def drop_if_empty(body: Json) -> Json:
    """After an empty prefill, llama-server does not even begin the assistant's turn."""
    prefill, history = _prefill_of(body), body["messages"][:-1]
    if prefill is None or prefill.get("reasoning_content") or joined([prefill.get("content")]):
        return body
    if not history or history[-1].get("tool_calls"):
        return body
    flags = ("continue_final_message", "add_generation_prompt")
    return {k: v for k, v in body.items() if k not in flags} | {"messages": history}


def mark_after_reply(body: Json) -> Json:
    """Unless it is told to continue, llama-server refuses two assistant messages at the end."""
    follows_reply = [message["role"] for message in body["messages"][-2:]] == ["assistant"] * 2
    if follows_reply and _prefill_of(body):
        return _continuing(body, body.get("continue_final_message") or True)
    return body


def _prefill_of(body: Json) -> Json | None:
    asked, opens_turn = body.get("continue_final_message"), body.get("add_generation_prompt")
    is_continued = opens_turn is None if asked is None else asked and not opens_turn
    _, last = split_prefill(body["messages"])
    return last[0] if last and is_continued else None


def _continuing(body: Json, field: str | bool) -> Json:
    return body | {"continue_final_message": field, "add_generation_prompt": False}


def _with_thinking(body: Json) -> Json:
    """With thinking switched off, a template would drop the thought."""
    kwargs = body.get("chat_template_kwargs")
    if isinstance(kwargs, dict) and kwargs.get("enable_thinking") is False:
        body = body | {"chat_template_kwargs": kwargs | {"enable_thinking": True}}
    return {k: v for k, v in body.items() if (k, v) != ("reasoning_effort", "none")}
