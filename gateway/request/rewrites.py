"""The changes that the gateway makes to what a model reads."""

from collections.abc import Collection
from dataclasses import replace

from engine.protocol.errors import Json
from engine.protocol.messages import SYSTEM_ROLES
from gateway.request.calls import Call
from gateway.request.conversation import text_of
from gateway.request.fitting import effort, history, media, prefill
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
    if not all(map(history.is_well_formed, call.body["messages"])):
        return call
    needed = rules.repairs_with_tools if call.body.get("tools") else rules.repairs
    if rules.refused_efforts:
        call = _changed(call, effort.nearest(call.body, rules.refused_efforts), "effort")
    if rules.thinking_tags:
        call = _changed(
            call, prefill.as_thinking(call.body, rules.thinking_tags), "thinking_prefill"
        )
    if "empty_prefill" in needed:
        call = _changed(call, prefill.drop_if_empty(call.body), "empty_prefill")
    messages, made = history.repair(call.body["messages"], needed)
    call = _rewritten(call, messages, *made)
    if "two_prefills" in needed:  # which changes nothing that the model reads
        call = replace(call, body=prefill.mark_after_reply(call.body))
    return call


def _changed(call: Call, body: Json, name: str) -> Call:
    return call if body == call.body else replace(call, body=body, rewrites=(*call.rewrites, name))


def _rewritten(call: Call, messages: list[Json], *names: str) -> Call:
    return replace(call, body=call.body | {"messages": messages}, rewrites=(*call.rewrites, *names))
