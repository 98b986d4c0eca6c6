"""Fits what a request says of thinking: its effort, and a prefill that begins a thought."""

from collections.abc import Collection
from typing import Any, NamedTuple

from engine.protocol.errors import Json
from gateway.request.fitting.content import joined, split_prefill

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class ThinkingTags(NamedTuple):
    """With the white space that the template puts around them."""

    opening: str
    closing: str
    is_opened_by_template: bool


def nearest_effort(body: Json, refused: Collection[str]) -> Json:
    """Of two levels that are equally near, the higher."""
    taken = [rank for rank in reversed(range(len(EFFORTS))) if EFFORTS[rank] not in refused]

    def fitted(fields: Json) -> Json:
        asked = fields.get("reasoning_effort")
        if not (taken and asked in EFFORTS and asked in refused):
            return fields
        nearest = min(taken, key=lambda rank: abs(rank - EFFORTS.index(asked)))
        return fields | {"reasoning_effort": EFFORTS[nearest]}

    if isinstance(kwargs := body.get("chat_template_kwargs"), dict):
        body = body | {"chat_template_kwargs": fitted(kwargs)}
    return fitted(body)


def prefill_as_thinking(body: Json, tags: ThinkingTags) -> Json:
    """As content, such a prefill would follow a thought that the template has closed already."""
    history, prefill = split_prefill(body["messages"])
    if not (history and prefill and _is_continued(body)) or prefill[0].get("reasoning_content"):
        return body
    text, opening = joined([prefill[0].get("content")]), tags.opening.strip()
    if not isinstance(text, str) or not text.lstrip().startswith(opening):
        return body
    thought, closed, answer = text.lstrip().removeprefix(opening).partition(tags.closing.strip())
    thought, answer = thought.lstrip("\n"), answer.lstrip("\n")
    if closed:
        thought = thought.rstrip("\n")
    if thought or not closed:
        body = _with_thinking(body)
    if (
        not (thought or closed)
        and tags.is_opened_by_template
        and history[-1]["role"] != "assistant"
    ):
        afresh = {"continue_final_message": False, "add_generation_prompt": True}
        return body | {"messages": history} | afresh
    # To a backend, an empty thought is no thought.
    begun = prefill[0] | {
        "content": answer,
        "reasoning_content": thought or ("" if answer else "\n"),
    }
    field = "content" if closed else "reasoning_content"
    return body | {
        "messages": [*history, begun],
        "continue_final_message": field,
        "add_generation_prompt": False,
    }


def _is_continued(body: Json) -> bool:
    if body.get("continue_final_message") is None:
        return body.get("add_generation_prompt") is None
    return bool(body["continue_final_message"]) and not body.get("add_generation_prompt")


def _with_thinking(body: Json) -> Json:
    """With thinking switched off, a template would drop the thought."""
    kwargs: Any = body.get("chat_template_kwargs")
    if isinstance(kwargs, dict) and kwargs.get("enable_thinking") is False:
        body = body | {"chat_template_kwargs": kwargs | {"enable_thinking": True}}
    return {k: v for k, v in body.items() if (k, v) != ("reasoning_effort", "none")}
