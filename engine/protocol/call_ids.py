"""The ids of tool calls, which the engine and the gateway must make alike."""

import secrets

from xxhash import xxh3_64_hexdigest

SHORT_LENGTH = 9


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def short_call_id(sent: str) -> str:
    """The templates that check ids refuse any but Mistral's kind."""
    fits = len(sent) == SHORT_LENGTH and sent.isalnum()
    return sent if fits else xxh3_64_hexdigest(sent.encode())[:SHORT_LENGTH]
