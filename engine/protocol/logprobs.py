"""The log-probabilities of a text completion."""

from engine.protocol.errors import Json


def text_logprobs(scores: list[Json]) -> Json:
    """OpenAI's clients read the parallel lists, and llama.cpp's read `content`."""
    return {
        "tokens": [score["token"] for score in scores],
        "token_logprobs": [score["logprob"] for score in scores],
        "top_logprobs": [{t["token"]: t["logprob"] for t in s["top_logprobs"]} for s in scores],
        "content": scores,
    }
