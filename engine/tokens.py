"""Token sequences, as the engine and the gateway both hold them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Logits = NDArray[np.float32]


def as_tokens(ids: Sequence[int]) -> Tokens:
    return np.array(ids, dtype=np.int32)


NO_TOKENS = as_tokens([])


def common_prefix(first: Tokens, second: Tokens) -> int:
    """How many leading tokens the two have in common."""
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = first[:length] != second[:length]
    position = int(differs.argmax())
    return position if differs[position] else length
