"""A tiny model that recites texts, so that a grammar other than the test's can constrain it.

Each text is cut into tokens of its own, and each of those predicts the next, whatever came before.
A bias on a text's first token chooses it.
"""

import gguf
import numpy as np

from tests.support.tiny_models import BYTES, SPECIAL, TEMPLATE, _finish

WIDTH, HEAD, EOS = 256, 32, 2
SURE, CHOSEN = 100, 50


def spelling(control):
    """A bias towards the tokens that a tokenizer would choose, and of those towards "a"."""
    first_control = len(SPECIAL) + len(BYTES) + 1
    biases = [[token, 2 * SURE] for token in range(len(SPECIAL), first_control)]
    biases += [[first_control + number, 3 * SURE] for number in range(len(control))]
    return {"logit_bias": [*biases, [len(SPECIAL) + ord("a"), 2 * SURE]]}


def write(path, texts, control=()):
    """Returns the request fields for each text. None is recited with the `control` tokens."""
    tokens, following, fields = [*SPECIAL, *BYTES, "▁", *control], {}, {}
    for text in texts:
        ids = []
        for piece in _pieces(text.replace(" ", "▁"), tokens):
            ids.append(len(tokens))
            tokens.append(piece)
        following |= zip(ids, [*ids[1:], EOS], strict=True)
        fields[text] = {"logit_bias": [[ids[0], CHOSEN]], "temperature": 0}

    out, types = gguf.GGUFWriter(path, "llama"), gguf.TokenType
    out.add_context_length(32768)
    out.add_embedding_length(WIDTH)
    out.add_block_count(1)
    out.add_feed_forward_length(HEAD)
    out.add_head_count(1)
    out.add_key_length(HEAD)
    out.add_value_length(HEAD)
    out.add_rope_dimension_count(HEAD)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_tokenizer_model("llama")
    out.add_token_list(tokens)
    out.add_token_scores([0.0] * len(tokens))
    kinds = [types.UNKNOWN, *[types.CONTROL] * 3, *[types.BYTE] * 256, types.NORMAL]
    kinds += [types.CONTROL] * len(control)
    out.add_token_types(kinds + [types.NORMAL] * (len(tokens) - len(kinds)))
    out.add_bos_token_id(1)
    out.add_eos_token_id(EOS)
    out.add_add_space_prefix(False)
    out.add_chat_template(TEMPLATE)

    embeddings = np.random.default_rng(0).choice([-1.0, 1.0], (len(tokens), WIDTH))
    output = np.zeros_like(embeddings)
    for token, next_token in following.items():
        output[next_token] += embeddings[token] * SURE / WIDTH
    weights = {"token_embd": embeddings, "output": output, "output_norm": np.ones(WIDTH)}
    weights |= {f"blk.0.{name}_norm": np.ones(WIDTH) for name in ("attn", "ffn")}
    for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "attn_output", "ffn_down"):
        shape = (WIDTH, HEAD) if name in ("attn_output", "ffn_down") else (HEAD, WIDTH)
        weights[f"blk.0.{name}"] = np.zeros(shape)
    for name, values in weights.items():
        out.add_tensor(f"{name}.weight", values.astype(np.float32))
    _finish(out)
    return fields


def write_projector(path):
    """The least that llama.cpp takes for eyes."""
    out, inner, patch, side = gguf.GGUFWriter(path, "clip"), 16, 4, 32
    out.add_bool("clip.has_vision_encoder", True)
    out.add_string("clip.projector_type", "gemma3")
    sizes = dict.fromkeys(["embedding_length", "feed_forward_length"], inner)
    sizes |= {"block_count": 0, "projection_dim": WIDTH, "attention.head_count": 1}
    sizes |= {"image_size": side, "patch_size": patch, "projector.scale_factor": 2}
    for name, size in sizes.items():
        out.add_uint32(f"clip.vision.{name}", size)
    out.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for name in ("mean", "std"):
        out.add_array(f"clip.vision.image_{name}", [0.5] * 3)
    shapes = {
        "v.patch_embd": (inner, 3, patch, patch),
        "v.position_embd": ((side // patch) ** 2, inner),
        "mm.soft_emb_norm": (inner,),
        "mm.input_projection": (inner, WIDTH),
    }
    for name, shape in shapes.items():
        out.add_tensor(f"{name}.weight", np.full(shape, 0.1, np.float32))
    _finish(out)


def _pieces(text, taken):
    """Three characters or more, so that no prompt is ever tokenized into one."""
    pieces = []
    while text:
        starts = (text[:length] for length in range(3, len(text) + 1))
        piece = next((start for start in starts if start not in [*taken, *pieces]), text)
        text = text.removeprefix(piece)
        while len(piece) < 3 or piece in [*taken, *pieces]:
            piece = pieces.pop() + piece
        pieces.append(piece)
    return pieces
