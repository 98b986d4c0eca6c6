"""Token sequences, as the engine and the gateway both hold them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.protocol.errors import ContextOverflowError

Tokens = NDArray[np.int32]
Logits = NDArray[np.float32]


class Run(NamedTuple):
    """Consecutive tokens of one sequence. The last `outputs` of them get logits."""

    sequence: int
    start: int
    tokens: Tokens
    outputs: int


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


def kept_tokens(prompt: Tokens, n_keep: int, bos_tokens: int) -> int:
    """llama.cpp's `n_keep` does not count the BOS token, and -1 is the whole prompt."""
    return len(prompt) if n_keep < 0 else n_keep + bos_tokens


def fit_prompt(prompt: Tokens, context: int, keep: int | None) -> Tokens:
    """Cut after the first `keep` tokens, in steps so large that the next request cuts the same."""
    if len(prompt) < context:
        return prompt
    if keep is None or keep >= context - 1:
        raise ContextOverflowError(len(prompt), context, "prompt")
    step = (context - keep) // 2
    dropped = ((len(prompt) - context) // step + 1) * step
    return np.concatenate([prompt[:keep], prompt[keep + dropped :]])
