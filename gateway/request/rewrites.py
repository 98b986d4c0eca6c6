"""The changes that the gateway makes to what a model reads."""

from collections.abc import Collection
from dataclasses import replace

from engine.protocol.errors import Json
from engine.protocol.messages import SYSTEM_ROLES
from gateway.request.calls import Call
from gateway.request.conversation import text_of
from gateway.request.fitting import history, media, thinking
from gateway.request.template_rules import TemplateRules

BILLING_HEADER = "x-anthropic-billing-header:"


def drop_billing_header(call: Call) -> Call:
    """Claude Code opens its system prompt with a block that differs in each conversation."""
    first, *rest = call.body["messages"]
    content = first.get("content")
    if first.get("role") not in SYSTEM_ROLES or not content:
        return call
    block, *others = content if isinstance(content, list) else [content]
    text = text_of([block])
    if not text.startswith(BILLING_HEADER):
        return call
    after = text.partition("\n")[2]
    kept = [{"type": "text", "text": after}, *others] if after else others
    messages = [first | {"content": kept}, *rest] if kept else rest
    return _rewritten(call, messages or [first], "billing_header")


def leave_out_media(call: Call, unread: Collection[str]) -> Call:
    """An old image would otherwise fail every later turn. A new one is refused."""
    media.refuse_new(call.body["messages"], unread)
    return _rewritten(call, media.with_placeholders(call.body["messages"], unread), "old_media")


def fit_to_template(call: Call, rules: TemplateRules) -> Call:
    body, made = call.body, []
    if not all(map(history.is_well_formed, body["messages"])):
        return call
    if rules.thinking_tags:
        before, body = body, thinking.prefill_as_thinking(body, rules.thinking_tags)
        if body is not before:
            made.append("thinking_prefill")
    if rules.refused_efforts:
        before, body = body, thinking.nearest_effort(body, rules.refused_efforts)
        if body != before:
            made.append("effort")
    needed = rules.repairs_with_tools if body.get("tools") else rules.repairs
    messages, repaired = history.repair(body["messages"], needed)
    return _rewritten(replace(call, body=body), messages, *made, *repaired)


def _rewritten(call: Call, messages: list[Json], *names: str) -> Call:
    return replace(call, body=call.body | {"messages": messages}, rewrites=(*call.rewrites, *names))
