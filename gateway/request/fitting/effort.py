"""A `reasoning_effort` that the template lacks."""

from collections.abc import Collection

from engine.protocol.errors import Json

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def nearest(body: Json, refused: Collection[str]) -> Json:
    """Of two levels that are equally near, the higher."""
    taken = [rank for rank in reversed(range(len(EFFORTS))) if EFFORTS[rank] not in refused]

    def fitted(fields: Json) -> Json:
        asked = fields.get("reasoning_effort")
        if not (taken and asked in EFFORTS and asked in refused):
            return fields
        best = min(taken, key=lambda rank: abs(rank - EFFORTS.index(asked)))
        return fields | {"reasoning_effort": EFFORTS[best]}

    if isinstance(kwargs := body.get("chat_template_kwargs"), dict):
        body = body | {"chat_template_kwargs": fitted(kwargs)}
    return fitted(body)
