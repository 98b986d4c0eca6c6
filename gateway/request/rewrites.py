"""The only two changes that the gateway makes to what a model reads."""

from dataclasses import replace

from engine.protocol.errors import Json
from engine.protocol.messages import SYSTEM_ROLES
from gateway.request.calls import Call
from gateway.request.conversation import text_of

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


def inline_late_system(call: Call) -> Call:
    """Render a mid-list system message as user text. At the top, it would break every prefix."""
    original = call.body["messages"]
    if not any(message.get("role") in SYSTEM_ROLES for message in original[1:]):
        return call
    messages = original[:1]
    was_moved = False
    for message in original[1:]:
        is_moved, last = message.get("role") in SYSTEM_ROLES, messages[-1]
        # The templates that refuse such messages often insist that roles alternate, too.
        if is_moved:
            joins = last.get("role") in ("user", *SYSTEM_ROLES)
        else:
            joins = was_moved and message.get("role") == last.get("role") == "user"
        if joins:
            messages[-1] = last | {"content": [*_parts(last), *_parts(message)]}
        else:
            messages.append(message | {"role": "user"} if is_moved else message)
        was_moved = is_moved
    return _rewritten(call, messages, "late_system")


def _parts(message: Json) -> list[Json]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _rewritten(call: Call, messages: list[Json], name: str) -> Call:
    return replace(call, body=call.body | {"messages": messages}, rewrites=(*call.rewrites, name))
