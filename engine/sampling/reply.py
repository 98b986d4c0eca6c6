"""One reply in the making: its tokens, its text and its end."""

from engine.llama.vocabulary import Vocabulary
from engine.protocol.options import GenerationOptions
from engine.protocol.tokens import Logits
from engine.sampling.sampler import Sampler, describe, log_softmax
from engine.sampling.text import ReplyText
from engine.scheduler.reports import Ending, Finished, Piece


class Reply:
    def __init__(
        self,
        vocabulary: Vocabulary,
        sampler: Sampler,
        options: GenerationOptions,
        visible: frozenset[int] = frozenset(),
    ) -> None:
        """Control tokens add no text, except the `visible` ones that a parser looks for."""
        self.text = ReplyText(options.stop)
        self.ending: Ending | None = None
        self._vocabulary = vocabulary
        self._sampler = sampler
        self._alternatives = options.alternatives
        self._scores_draws = options.post_sampling_probs
        stops = {vocabulary.special_tokens.get(stop) for stop in options.stop}
        self._silent = vocabulary.control_tokens - visible - stops

    def closing(self) -> Finished:
        return Finished(self.ending or "limit", self.text.held, self.text.stopped_by)

    def next(self, logits: Logits) -> Piece:
        scores = None if self._alternatives is None else log_softmax(logits)
        token = self._sampler.sample(logits)
        text = ""
        if token in self._vocabulary.end_tokens:
            self.ending = "eos"
        elif token not in self._silent:
            text = self.text.add(self._vocabulary.piece(token))
            if self.text.stopped_by:
                self.ending = "word"
        if scores is None:
            return Piece(token, text, None)
        count = self._alternatives or 0
        if self._scores_draws:
            return Piece(token, text, self._sampler.describe_draw(token, count))
        return Piece(token, text, describe(scores, token, count))
