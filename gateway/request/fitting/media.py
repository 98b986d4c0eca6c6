"""Images, sounds and files in a chat whose model cannot read them."""

from collections.abc import Collection
from typing import Any

from engine.protocol.errors import Json, RequestError
from gateway.request.fitting.content import text_part

# The modality that a backend must have for each type of part. None has one for files.
MEDIA = {
    "image_url": "vision",
    "input_audio": "audio",
    "input_video": "video",
    "video_url": "video",
    "file": "file",
}
NOUNS = {"vision": "images", "audio": "audio", "video": "video", "file": "files"}


def modalities_in(messages: list[Json]) -> set[str]:
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return {*filter(None, map(_modality, parts))}


def with_placeholders(messages: list[Json], unread: Collection[str]) -> list[Json]:
    def readable(part: Any) -> Any:
        if (modality := _modality(part)) in unread:
            return text_part(f"[Left out: this model cannot read {NOUNS[modality]}.]")
        return part

    return [
        m | {"content": [*map(readable, m["content"])]} if isinstance(m.get("content"), list) else m
        for m in messages
    ]


def refuse_new(messages: list[Json], unread: Collection[str]) -> None:
    """A tool's image is old once the user has spoken, or the chat could never get past it."""
    has_user_spoken = False
    for number in reversed(range(len(messages))):
        role = messages[number].get("role")
        if (role == "assistant" and number < len(messages) - 1) or (
            role == "tool" and has_user_spoken
        ):
            return
        has_user_spoken |= role == "user"
        if found := modalities_in([messages[number]]).intersection(unread):
            param = f"messages.{number}.content"
            reason = f"this model cannot read {NOUNS[min(found)]}. Use an upstream that can"
            raise RequestError(f"{param}: {reason}", param=param)


def _modality(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    return MEDIA.get(kind, "") if isinstance(kind, str) else ""
