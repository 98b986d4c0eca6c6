"""Llama's forward pass as Transformers defines it, in numpy, to judge a conversion by."""

import numpy as np


def frequencies(config, head):
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    plain = rope.get("rope_theta", config["rope_theta"]) ** -(np.arange(0, head, 2) / head)
    slowed = plain / rope.get("factor", 1)
    if rope.get("rope_type") != "llama3":
        return slowed
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    wavelength, context = 2 * np.pi / plain, rope["original_max_position_embeddings"]
    smooth = (context / wavelength - low) / (high - low)
    blended = (1 - smooth) * slowed + smooth * plain
    return np.select(
        [wavelength < context / high, wavelength > context / low], [plain, slowed], blended
    )


def logits(config, tensors, tokens):
    weights = {name.removesuffix(".weight"): t.astype(np.float64) for name, t in tensors.items()}
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head = config.get("head_dim", config["hidden_size"] // heads)
    angles = np.tile(np.outer(np.arange(len(tokens)), frequencies(config, head)), 2)

    def norm(x, name):
        return weights[name] * x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"])

    def project(x, name):
        return x @ weights[name].T

    def by_head(x):
        return x.reshape(len(tokens), -1, head).swapaxes(0, 1)

    def rotate(x):
        first, second = np.split(x, 2, axis=-1)
        return x * np.cos(angles) + np.concatenate([-second, first], -1) * np.sin(angles)

    x = weights["model.embed_tokens"][tokens]
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (by_head(project(normed, f"{layer}.self_attn.{part}_proj")) for part in "qkv")
        k, v = (np.repeat(shared, heads // kv_heads, axis=0) for shared in (k, v))
        scores = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(head)))
        attended = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1)
        x = x + project(attended.reshape(len(tokens), -1), f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (project(normed, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        x = x + project(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    output = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    return project(norm(x, "model.norm"), output)
