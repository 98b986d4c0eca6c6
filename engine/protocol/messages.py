"""Where a chat's system prompt ends."""

from engine.protocol.errors import Json

SYSTEM_ROLES = ("system", "developer")


def leading_system(messages: list[Json]) -> int:
    """How many system messages the conversation opens with."""
    others = (n for n, message in enumerate(messages) if message.get("role") not in SYSTEM_ROLES)
    return next(others, len(messages))


def opening(body: Json, text: str) -> Json:
    """The request as it would be for a new chat with the same system prompt and tools."""
    system = body["messages"][: leading_system(body["messages"])]
    return body | {"messages": [*system, {"role": "user", "content": text}]}
