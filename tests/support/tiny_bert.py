"""A tiny random-weight BERT, which makes embeddings or reranks. It takes one token a letter."""

import string
from pathlib import Path

import gguf
import numpy as np

WIDTH, FEED_FORWARD, HEADS, LAYERS, CONTEXT = 64, 128, 4, 2, 256
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TOKENS = [*SPECIAL, *string.ascii_lowercase, *(f"▁{letter}" for letter in string.ascii_lowercase)]
ADDED_TOKENS = 2  # [CLS] and [SEP]

LAYER_SHAPES = {
    **dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH)),
    **dict.fromkeys(["attn_output_norm", "layer_output_norm"], (WIDTH,)),
    "ffn_up": (FEED_FORWARD, WIDTH),
    "ffn_down": (WIDTH, FEED_FORWARD),
}
TABLE_ROWS = {"token_embd": len(TOKENS), "token_types": 2, "position_embd": CONTEXT}


def write(
    path: Path, pooling: gguf.PoolingType | None = gguf.PoolingType.MEAN, *, has_head: bool = False
) -> None:
    out = gguf.GGUFWriter(path, "bert")
    out.add_context_length(CONTEXT)
    out.add_embedding_length(WIDTH)
    out.add_block_count(LAYERS)
    out.add_feed_forward_length(FEED_FORWARD)
    out.add_head_count(HEADS)
    out.add_layer_norm_eps(1e-12)
    out.add_causal_attention(False)
    if pooling is not None:
        out.add_pooling_type(pooling)

    types = gguf.TokenType
    out.add_tokenizer_model("bert")
    out.add_token_list(TOKENS)
    out.add_token_types([types.CONTROL if token in SPECIAL else types.NORMAL for token in TOKENS])
    out.add_token_type_count(2)
    out.add_pad_token_id(0)
    out.add_unk_token_id(1)
    out.add_bos_token_id(2)
    out.add_sep_token_id(3)
    out.add_mask_token_id(4)
    out.add_add_eos_token(True)
    out.add_add_sep_token(False)

    random = np.random.default_rng(0)
    for name, rows in TABLE_ROWS.items():
        out.add_tensor(f"{name}.weight", random.normal(size=(rows, WIDTH)).astype(np.float32))
    shapes = {f"blk.{n}.{name}": s for n in range(LAYERS) for name, s in LAYER_SHAPES.items()}
    head = {"cls": (WIDTH, WIDTH), "cls.output": (1, WIDTH)} if has_head else {}
    for name, shape in (shapes | {"token_embd_norm": (WIDTH,)} | head).items():
        weights = np.ones(shape) if len(shape) == 1 else random.normal(0, shape[1] ** -0.5, shape)
        out.add_tensor(f"{name}.weight", weights.astype(np.float32))
        out.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
