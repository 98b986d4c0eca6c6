"""Writes a Q8_0 model with Llama-3-8B's shapes and random weights, for timing on a GPU.

    python -m bench.random_model VOCABULARY.gguf OUT.gguf

The tokenizer and the chat template come from any GGUF with a byte-level BPE vocabulary. Replies
are strings of unrelated words, which never end early and give drafting nothing to copy.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

Q8_0 = gguf.GGMLQuantizationType.Q8_0
BLOCK_WEIGHTS, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[Q8_0]
RANDOM_BYTE_DEVIATION = 74
WORD = re.compile("Ġ[a-z]{3,}")  # a space and letters: such a reply tokenizes back as it was made
# Attention that is spread evenly adds the same vector at every position, and replies then loop.
GAINS = {"attn_q": 3.0, "attn_output": 0.3}


class Shape(NamedTuple):
    layers: int = 32
    width: int = 4096
    feed_forward: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128_256


def write(donor: Path, path: Path, shape: Shape) -> None:
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(131_072)
    out.add_block_count(shape.layers)
    out.add_embedding_length(shape.width)
    out.add_feed_forward_length(shape.feed_forward)
    out.add_head_count(shape.heads)
    out.add_head_count_kv(shape.kv_heads)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_rope_freq_base(500_000)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    tokens = _borrow_tokenizer(donor, out, shape.vocabulary)

    tensors = _tensors(shape._replace(vocabulary=len(tokens)))
    for name, size in tensors.items():
        if len(size) == 1:
            out.add_tensor_info(f"{name}.weight", size, np.dtype(np.float32), 4 * size[0])
        else:
            stored = gguf.quant_shape_to_byte_shape(size, Q8_0)
            out.add_tensor_info(
                f"{name}.weight", stored, np.dtype(np.uint8), stored[0] * stored[1], Q8_0
            )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for name, size in tensors.items():
        if len(size) == 1:
            out.write_tensor_data(np.ones(size, np.float32))
            continue
        rows, columns = size
        gain = GAINS.get(name.rpartition(".")[2], 1.0)
        deviation = 1.0 if name == "token_embd" else gain * columns**-0.5
        weights = _random_matrix(random, rows, columns, deviation)
        if name == "output":
            weights[[not WORD.fullmatch(token) for token in tokens]] = 0
        out.write_tensor_data(weights)
    out.close()


def _borrow_tokenizer(donor: Path, out: gguf.GGUFWriter, size: int) -> list[str]:
    """Pads the vocabulary to `size`, since logits are a real part of a step's cost."""
    fields = gguf.GGUFReader(donor).fields
    tokens: list[str] = fields[gguf.Keys.Tokenizer.LIST].contents()
    padding = [f"[PAD{number}]" for number in range(len(tokens), size)]
    additions: dict[str, object] = {
        gguf.Keys.Tokenizer.LIST: padding,
        gguf.Keys.Tokenizer.TOKEN_TYPE: [int(gguf.TokenType.UNUSED)] * len(padding),
    }
    for key, field in fields.items():
        if key.startswith("tokenizer."):
            value = field.contents() + additions[key] if key in additions else field.contents()
            out.add_key_value(key, value, *field.types)
    return tokens + padding


def _tensors(shape: Shape) -> dict[str, tuple[int, ...]]:
    width = shape.width
    layer: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (width // shape.heads * shape.kv_heads, width)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (shape.feed_forward, width)),
        "ffn_down": (width, shape.feed_forward),
    }
    return {
        **dict.fromkeys(["token_embd", "output"], (shape.vocabulary, width)),
        "output_norm": (width,),
        **{f"blk.{n}.{name}": size for n in range(shape.layers) for name, size in layer.items()},
    }


def _random_matrix(
    random: np.random.Generator, rows: int, columns: int, deviation: float
) -> NDArray[np.uint8]:
    """A block is a 16-bit scale and 32 signed bytes, so random bytes need only their scales set."""
    size = rows * columns // BLOCK_WEIGHTS * BLOCK_BYTES
    data = random.bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size]
    data.view(np.float16)[:: BLOCK_BYTES // 2] = deviation / RANDOM_BYTE_DEVIATION
    return data.reshape(rows, -1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("vocabulary", type=Path, help="a GGUF to take the tokenizer from")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    write(arguments.vocabulary, arguments.out, Shape())
