"""Three tiny random-weight GGUF models, one for each kind of memory that llama.cpp has.

`full` is plain attention (llama), `window` has a 32-token sliding window (gemma3) and `hybrid`
mixes attention with recurrent layers (lfm2). They talk nonsense, one token a byte, but run through
the real library in milliseconds, and their logits depend on the whole prompt: a cached run that
disagrees with a cold one is a cache bug.
"""

import string
from pathlib import Path

import gguf
import numpy as np

WIDTH, FEED_FORWARD, HEADS, KV_HEADS, LAYERS = 128, 256, 4, 2, 4
HEAD = WIDTH // HEADS
ARCHITECTURES = {"full": "llama", "window": "gemma3", "hybrid": "lfm2"}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LETTERS = ["▁", *string.ascii_letters]
TOKENS = SPECIAL + BYTES + LETTERS


def layer_shapes(kind: str, recurrent: bool) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {
        "attn_norm": (WIDTH,),
        "ffn_norm": (WIDTH,),
        "ffn_gate": (FEED_FORWARD, WIDTH),
        "ffn_up": (FEED_FORWARD, WIDTH),
        "ffn_down": (WIDTH, FEED_FORWARD),
    }
    if recurrent:
        return shapes | {
            "shortconv.conv": (WIDTH, 3),
            "shortconv.in_proj": (3 * WIDTH, WIDTH),
            "shortconv.out_proj": (WIDTH, WIDTH),
        }
    shapes |= dict.fromkeys(["attn_q", "attn_output"], (WIDTH, WIDTH))
    shapes |= dict.fromkeys(["attn_k", "attn_v"], (KV_HEADS * HEAD, WIDTH))
    if kind != "full":
        shapes |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (HEAD,))
    if kind == "window":
        shapes |= dict.fromkeys(["post_attention_norm", "post_ffw_norm"], (WIDTH,))
    return shapes


def write(
    kind: str,
    path: Path,
    seed: int = 0,
    metadata: dict[str, int] | None = None,
    markers: tuple[str, ...] = (),
) -> None:
    """`markers` become user-defined tokens."""
    tokens = [*SPECIAL, *BYTES, *markers, *LETTERS]
    out = gguf.GGUFWriter(path, ARCHITECTURES[kind])
    for key, value in (metadata or {}).items():
        out.add_uint32(key, value)
    recurrent = [kind == "hybrid" and layer % 2 == 0 for layer in range(LAYERS)]
    out.add_context_length(32768)
    out.add_embedding_length(WIDTH)
    out.add_block_count(LAYERS)
    out.add_feed_forward_length(FEED_FORWARD)
    out.add_head_count(HEADS)
    out.add_head_count_kv([0 if r else KV_HEADS for r in recurrent] if any(recurrent) else KV_HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    if kind == "window":
        out.add_sliding_window(32)
        out.add_sliding_window_pattern(2)
    if kind == "hybrid":
        out.add_shortconv_l_cache(3)

    types = gguf.TokenType
    out.add_tokenizer_model("llama")
    out.add_token_list(tokens)
    out.add_token_scores([0.0] * len(tokens))
    out.add_token_types(
        [types.UNKNOWN, *[types.CONTROL] * 3, *[types.BYTE] * 256]
        + [types.USER_DEFINED] * len(markers)
        + [types.NORMAL] * len(LETTERS)
    )
    out.add_bos_token_id(1)
    out.add_eos_token_id(2)
    out.add_add_space_prefix(False)
    out.add_chat_template(TEMPLATE)

    final_norm = "token_embd_norm" if kind == "hybrid" else "output_norm"
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        ["token_embd", "output"], (len(tokens), WIDTH)
    )
    shapes[final_norm] = (WIDTH,)
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{n}": s for n, s in layer_shapes(kind, recurrent[layer]).items()}
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        weights = np.ones(shape) if len(shape) == 1 else random.normal(0, shape[1] ** -0.5, shape)
        if name == "output":  # only letters win, so replies are valid text and never end early
            weights[: -len(LETTERS)] = 0
        out.add_tensor(f"{name}.weight", weights.astype(np.float32))
    _finish(out)


def write_control_vector(path: Path) -> None:
    out, chance = gguf.GGUFWriter(path, "controlvector"), np.random.default_rng(0)
    for layer in range(1, LAYERS):
        out.add_tensor(f"direction.{layer}", chance.normal(0, 0.3, WIDTH).astype(np.float32))
    _finish(out)


def write_adapter(
    path: Path, rank: int = 8, seed: int = 0, invocation: tuple[int, ...] = ()
) -> None:
    """A LoRA for `full` that changes the values in its KV. With `invocation` tokens, an aLoRA."""
    out, chance = gguf.GGUFWriter(path, ARCHITECTURES["full"]), np.random.default_rng(seed)
    if invocation:
        types = gguf.GGUFValueType
        out.add_key_value("adapter.alora.invocation_tokens", invocation, types.ARRAY, types.UINT32)
    out.add_type("adapter")
    out.add_string("adapter.type", "lora")
    for layer in range(LAYERS):
        for half, shape in {"a": (rank, WIDTH), "b": (KV_HEADS * HEAD, rank)}.items():
            weights = chance.normal(0, 0.2, shape).astype(np.float32)
            out.add_tensor(f"blk.{layer}.attn_v.weight.lora_{half}", weights)
    _finish(out)


def _finish(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
