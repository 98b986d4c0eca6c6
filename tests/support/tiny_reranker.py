"""A tiny random-weight Qwen3 that reranks: a decoder with a template, and a head for yes and no."""

from pathlib import Path

import gguf
import numpy as np

from tests.support.tiny_models import FEED_FORWARD, HEADS, KV_HEADS, TOKENS, WIDTH, layer_shapes

CONTEXT, LAYERS = 1024, 2
TEMPLATE = "<|im_start|>user\n{query}\nIn: {document}<|im_end|>\n<|im_start|>assistant\n"


def write(path: Path, *, tensors_per_file: int = 0) -> None:
    out = gguf.GGUFWriter(path, "qwen3", split_max_tensors=tensors_per_file)
    out.add_context_length(CONTEXT)
    out.add_embedding_length(WIDTH)
    out.add_block_count(LAYERS)
    out.add_feed_forward_length(FEED_FORWARD)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_pooling_type(gguf.PoolingType.RANK)
    out.add_classifier_output_labels(["yes", "no"])
    out.add_string("tokenizer.chat_template.rerank", TEMPLATE)

    types = gguf.TokenType
    kinds = [types.UNKNOWN, *[types.CONTROL] * 3, *[types.BYTE] * 256]
    out.add_tokenizer_model("llama")
    out.add_token_list(TOKENS)
    out.add_token_scores([0.0] * len(TOKENS))
    out.add_token_types(kinds + [types.NORMAL] * (len(TOKENS) - len(kinds)))
    out.add_add_space_prefix(False)

    layer = layer_shapes("hybrid", recurrent=False)
    shapes = {f"blk.{n}.{name}": s for n in range(LAYERS) for name, s in layer.items()}
    shapes |= {"token_embd": (len(TOKENS), WIDTH), "output_norm": (WIDTH,)}
    random = np.random.default_rng(0)
    for name, shape in (shapes | {"cls.output": (2, WIDTH)}).items():
        weights = np.ones(shape) if len(shape) == 1 else random.normal(0, shape[1] ** -0.5, shape)
        out.add_tensor(f"{name}.weight", weights.astype(np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
