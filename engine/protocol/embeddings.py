"""Requests for embeddings and for reranking, and the forms that they want their answers in."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BeforeValidator, Field

from engine.protocol.errors import RequestError
from engine.protocol.options import Fields

RERANK_PATHS = ("/v1/rerank", "/v1/reranking", "/rerank", "/reranking")
MAX_TEXTS = 2048
INT16_RANGE = 32760


class EmbeddingRequest(Fields):
    input: Any = Field(None, validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    embd_normalize: Annotated[int, Field(ge=-1, le=64)] = 2
    """The p of the norm to divide by. -1 is none, and 0 scales to the range of an int16."""
    per_token: bool = False
    """The route has room for a vector for each token, which is all that pooling `none` gives."""

    def check_width(self, width: int) -> None:
        if (self.dimensions or 0) > width:
            raise RequestError(f"dimensions: this model has {width}", param="dimensions")

    def encode(self, vector: NDArray[np.float32]) -> Any:
        kept = vector[: self.dimensions].astype(np.float64)
        unit = (kept / (self._norm(kept) or 1)).astype("<f4")
        is_base64 = self.encoding_format == "base64"
        return base64.b64encode(unit.data).decode() if is_base64 else unit.tolist()

    def _norm(self, vector: NDArray[np.float64]) -> float:
        if self.embd_normalize == 0:
            return float(np.abs(vector).max()) / INT16_RANGE
        return float(np.linalg.norm(vector, self.embd_normalize)) if self.embd_normalize > 0 else 1


def _text_of(item: Any) -> Any:
    """Jina's and Cohere's clients may send `{"text": ...}`, whose text may be in parts."""
    if not isinstance(item, dict):
        return item
    if item.get("image") or item.get("video"):
        raise ValueError("this model reads text only")
    text = item.get("text")
    is_in_parts = isinstance(text, list) and all(isinstance(part, str) for part in text)
    return "".join(item["text"]) if is_in_parts else text


Text = Annotated[str, BeforeValidator(_text_of)]


class RerankRequest(Fields):
    query: Text
    documents: list[Text] = Field(min_length=1, max_length=MAX_TEXTS)
    top_n: Annotated[int, Field(ge=0)] | None = None
    truncation: Literal["auto", "disabled"] | bool = False

    @property
    def may_cut(self) -> bool:
        return self.truncation in ("auto", True)
