"""A request for embeddings, and the form that it wants them in."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from engine.protocol.errors import RequestError
from engine.protocol.options import Fields


class EmbeddingRequest(Fields):
    input: Any = Field(None, validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"

    def check_width(self, width: int) -> None:
        if (self.dimensions or 0) > width:
            raise RequestError(f"dimensions: this model has {width}", param="dimensions")

    def encode(self, vector: NDArray[np.float32]) -> Any:
        kept = vector[: self.dimensions]
        unit = (kept / (np.linalg.norm(kept) or 1)).astype("<f4")
        is_base64 = self.encoding_format == "base64"
        return base64.b64encode(unit.data).decode() if is_base64 else unit.tolist()
