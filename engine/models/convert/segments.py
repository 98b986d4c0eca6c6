"""One more layer in front of a BERT reranker, which tells the document from the query.

Such a model was trained with one "token type" vector added to the query's tokens, and another to
the document's. llama.cpp adds the first to all, which ruins the scores. So the file adds the second
by itself, and is then right in llama-server too:

1. The embeddings give up their two least used directions, to carry each token's position, and
   whether it is the separator. They are stored so small that their norm only scales them.
2. One head attends to the separator from each token after it, and adds the types' difference.
3. The feed-forward part takes the two directions out again, and the embeddings' real norm follows.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.models.convert.bert import BertConfig
from engine.models.convert.refusal import UnconvertibleError

Floats = NDArray[np.floating[Any]]

MOST_LOST = 0.003  # of the embeddings' variance; ms-marco-MiniLM loses 0.0008
FAINTNESS = 1e-3  # against the root of the norm's epsilon, which then is all that it divides by
POSITIONS_PER_UNIT = 512
SHARPNESS = 16  # in attention's logits, for each position


def tensors(
    config: BertConfig, words: Floats, positions: Floats, types: Floats, separator: int
) -> dict[str, Floats]:
    """The embeddings and their norm, and all of layer 0 but its last norm."""
    width = config.hidden_size
    tables = [_centred(table) for table in (words, positions + types[0], types[1:2] - types[0])]
    unit = np.linalg.norm(tables[0], axis=1).mean()
    spare = _spare_directions(tables)
    words, positions, difference = ((table - table @ spare.T @ spare) / unit for table in tables)
    place, mark = spare
    words[separator] += mark
    positions += np.outer(np.arange(len(positions)) / POSITIONS_PER_UNIT, place)
    faint = FAINTNESS * config.layer_norm_eps**0.5
    return {
        "token_embd.weight": (words * faint).astype(np.float32),
        "position_embd.weight": (positions * faint).astype(np.float32),
        "token_embd_norm.weight": np.full(width, 1 / FAINTNESS, np.float32),
        "token_embd_norm.bias": np.zeros(width, np.float32),
    } | _layer(config, place, mark, difference[0])


def _centred(table: Floats) -> Floats:
    return np.asarray(table - table.mean(axis=1, keepdims=True))


def _spare_directions(tables: list[Floats]) -> Floats:
    spread = sum((table.T @ table).astype(np.float64) / len(table) for table in tables)
    total = np.trace(spread)
    # Adding to every entry rules out the direction of the mean, which no norm lets through.
    variances, directions = np.linalg.eigh(spread + total)
    if variances[:2].sum() > MOST_LOST * total:
        raise UnconvertibleError("llama.cpp could not tell its query from its document")
    return np.asarray(directions[:, :2].T, np.float32)


def _layer(config: BertConfig, place: Floats, mark: Floats, added: Floats) -> dict[str, Floats]:
    width, inner = config.hidden_size, config.intermediate_size
    shapes = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (width, width))
    shapes |= {"ffn_up": (inner, width), "ffn_down": (width, inner)}
    weights = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()}
    biases = {name: np.zeros(rows, np.float32) for name, (rows, _) in shapes.items()}

    # Token i gives a separator at j the logit i - j - 1/2, and any other token -j. So a separator
    # that comes before it wins, or else the first token does, whose value is zero.
    gain = SHARPNESS * (width // config.num_attention_heads) ** 0.5
    position = POSITIONS_PER_UNIT * place
    weights["attn_q"][0], biases["attn_q"][:2] = position, (-0.5, gain)
    weights["attn_k"][:2] = gain * mark, -position
    weights["attn_v"][0] = mark
    weights["attn_output"][:, 0] = added

    # gelu(x) - gelu(-x) is x.
    both_ways = np.stack([place, -place, mark, -mark])
    weights["ffn_up"][:4], weights["ffn_down"][:, :4] = both_ways, -both_ways.T

    layer: dict[str, Floats] = {f"{name}.weight": values for name, values in weights.items()}
    layer |= {f"{name}.bias": values for name, values in biases.items()}
    layer["attn_output_norm.weight"] = np.ones(width, np.float32)
    layer["attn_output_norm.bias"] = np.zeros(width, np.float32)
    return {f"blk.0.{name}": values for name, values in layer.items()}
