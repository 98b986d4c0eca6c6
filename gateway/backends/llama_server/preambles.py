"""Finds the start of a prompt that other conversations are likely to share."""

from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import RequestError
from engine.protocol.messages import leading_system, opening
from engine.protocol.tokens import NO_TOKENS, Tokens, common_prefix
from gateway.backends.attempt import Attempt
from gateway.request.conversation import has_media

WORTH_PRIMING_BLOCKS = 4


async def preamble_of(attempt: Attempt) -> Tokens:
    """The tokens of the system prompt and the tools, up to where the first message differs."""
    ticket, backend = attempt.ticket, attempt.backend
    body, tokenizer = ticket.call.body, backend.driver.tokenizer
    if not (ticket.outline and tokenizer) or ticket.call.adapters or not ticket.call.may_reuse:
        return NO_TOKENS
    system = body["messages"][: leading_system(body["messages"])]
    is_short = ticket.outline.sizes[len(system)] < WORTH_PRIMING_BLOCKS * BLOCK_TOKENS
    if is_short or has_media(system) or attempt.fingerprint.tokens >= backend.profile.context:
        return NO_TOKENS
    try:
        first, second = [
            await tokenizer.tokens(opening(body, text), ticket.user.scope) for text in "A1"
        ]
    except RequestError:
        return NO_TOKENS
    return first[: common_prefix(first, second)]
