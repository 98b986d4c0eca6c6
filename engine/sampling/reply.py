"""One reply in the making: its tokens, its text and its end."""

import codecs
from collections import deque
from typing import NamedTuple

from engine.chat.watching import CallWatch, ThoughtWatch
from engine.llama.vocabulary import Vocabulary
from engine.protocol.options import GenerationOptions
from engine.protocol.stops import StopScanner
from engine.protocol.tokens import Logits
from engine.sampling.sampler import Sampler, describe, log_softmax
from engine.scheduler.reports import Ending, Finished, Piece

URGE = 1e4  # added to a token's logit, so that only a grammar can still forbid it


class Structure(NamedTuple):
    """What is known of a chat's reply. A completion's has none of it."""

    visible: frozenset[int] = frozenset()
    """Control tokens add no text, except these, which a parser looks for."""
    thought: ThoughtWatch | None = None
    calls: CallWatch | None = None


class Reply:
    def __init__(
        self,
        vocabulary: Vocabulary,
        sampler: Sampler,
        options: GenerationOptions,
        structure: Structure,
    ) -> None:
        self.ending: Ending | None = None
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopScanner(options.stop)
        self.sampler = sampler
        self._alternatives = options.alternatives
        self._scores_draws = options.post_sampling_probs
        visible, self._thought, self._calls = structure
        stops = {vocabulary.special_tokens.get(stop) for stop in options.stop}
        self._silent = vocabulary.control_tokens - visible - stops
        self._thinking_left = options.thinking_budget_tokens
        self._last_thought = options.reasoning_budget_message
        self._urged = deque[int]()

    def closing(self) -> Finished:
        """A character that the token limit cuts in half is left out."""
        return Finished(self.ending or "limit", self._stops.held, self._stops.stopped_by)

    def next(self, logits: Logits) -> Piece:
        scores = None if self._alternatives is None else log_softmax(logits)
        self._keep_to_thinking_budget(logits)
        token = self.sampler.sample(logits)
        text = ""
        if token in self._vocabulary.end_tokens:
            self.ending = "eos"
        elif token not in self._silent:
            text = self._add(self._vocabulary.piece(token))
        if scores is None:
            return Piece(token, text, None)
        count = self._alternatives or 0
        if self._scores_draws:
            return Piece(token, text, self.sampler.describe_draw(token, count))
        return Piece(token, text, describe(scores, token, count))

    def _add(self, piece: bytes) -> str:
        """Stop strings and tool calls belong to the answer, and mean nothing in the thinking."""
        text = self._decoder.decode(piece)
        thought, answer = self._thought.split(text) if self._thought else ("", text)
        if self._calls:
            self._calls.read(answer)
        shown = (self._stops.release() + thought if thought else "") + self._stops.add(answer)
        if self._stops.stopped_by:
            self.ending = "word"
        return shown

    def _keep_to_thinking_budget(self, logits: Logits) -> None:
        if self._thought and self._thought.is_thinking and self._thinking_left >= 0:
            if self._thinking_left:
                self._thinking_left -= 1
            elif not self._decoder.getstate()[0]:  # or a character would be cut in half
                ending = self._last_thought + self._thought.closing
                self._urged += self._vocabulary.tokenize_midway(ending)
                self._thinking_left = -1
        if self._urged:
            logits[self._urged.popleft()] += URGE
