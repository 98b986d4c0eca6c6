"""llama-server gives no log-probabilities without a runner-up, and twenty unless told a number.

It also refuses `logprobs` in a stream with tools, but takes its own `n_probs` everywhere.
"""

from engine.protocol.errors import Json
from engine.protocol.logprobs import text_logprobs


def request_fields(alternatives: int | None) -> Json:
    count = 0 if alternatives is None else max(1, alternatives)
    return {"logprobs": None, "top_logprobs": None, "n_probs": count}


def edit(choice: Json, alternatives: int, *, keeps_silent: bool) -> None:
    """The end token is silent. So is one that the server holds back for a stop string."""
    if not choice.get("logprobs"):
        return
    scores = [score for score in choice["logprobs"]["content"] if score["bytes"] or keeps_silent]
    for score in scores:
        name = "top_probs" if "top_probs" in score else "top_logprobs"
        if not alternatives:
            score[name] = []
        elif isinstance(score[name], list):  # a large reply's are not parsed
            del score[name][alternatives:]
    choice["logprobs"] = {"content": scores}
    if "text" in choice and all("logprob" in score for score in scores):
        choice["logprobs"] = text_logprobs(scores)
