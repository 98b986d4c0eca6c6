"""Finds the start of a prompt that other conversations are likely to share."""

from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import RequestError
from engine.protocol.tokens import NO_TOKENS, Tokens, common_prefix
from gateway.backends.attempt import Placement
from gateway.request.conversation import has_media, leading_system

WORTH_PRIMING_BLOCKS = 4


async def preamble_of(placement: Placement) -> Tokens:
    """The tokens of the system prompt and the tools, up to where the first message differs."""
    ticket, backend = placement.ticket, placement.backend
    body, tokenizer = ticket.call.body, backend.tokenizer
    if not (ticket.outline and tokenizer) or body.get("lora") or not ticket.may_reuse:
        return NO_TOKENS
    system = body["messages"][: leading_system(body["messages"])]
    is_short = ticket.outline.sizes[len(system)] < WORTH_PRIMING_BLOCKS * BLOCK_TOKENS
    if is_short or has_media(system) or placement.fingerprint.tokens >= backend.profile.context:
        return NO_TOKENS
    openings = (body | {"messages": [*system, {"role": "user", "content": text}]} for text in "A1")
    try:
        first, second = [await tokenizer.tokens(opening, ticket.user.scope) for opening in openings]
    except RequestError:
        return NO_TOKENS
    return first[: common_prefix(first, second)]
