"""Which of a worker's LoRA adapters a request uses, by llama-server's `lora` field."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from engine.protocol.errors import Json, RequestError
from engine.protocol.options import Fields

MAX_LISTED = 1024
# Far past any use. Larger scales overflow the KV, in a pool that other requests compute over.
MAX_SCALE = 100


class Scaled(NamedTuple):
    digest: str
    """Of the adapter's file."""
    scale: float


Adapters = tuple[Scaled, ...]
"""Those in effect, sorted. Equal where the model computes the same."""


class _Listed(BaseModel, strict=True, allow_inf_nan=False):
    id: int
    scale: Annotated[float, Field(ge=-MAX_SCALE, le=MAX_SCALE)] = 0.0


class _Request(Fields):
    lora: Annotated[list[_Listed], Field(max_length=MAX_LISTED)] = []


def in_effect(loaded: Sequence[tuple[str, float]], request: Json) -> Adapters:
    """`loaded` has each adapter's digest and default scale, in the order of their ids."""
    field = request.get("lora")
    listed = [] if field is None else _Request.read({"lora": field}).lora
    asked = {one.id: one.scale for one in listed}
    if not all(0 <= number < len(loaded) for number in asked):
        known = f"adapters with ids from 0 to {len(loaded) - 1}" if loaded else "no adapters"
        raise RequestError(f"lora: no such id. This model has {known}", param="lora")
    scaled = (
        Scaled(digest, float(np.float32(asked.get(number, 0) if asked else default)))
        for number, (digest, default) in enumerate(loaded)
    )
    return tuple(sorted(one for one in scaled if one.scale))
