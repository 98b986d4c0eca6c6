"""Holds sampling to a grammar, with llguidance."""

import threading
from collections.abc import Callable, Collection, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from engine.models.templates import limits
from engine.models.templates.grammars import too_large
from engine.protocol.errors import RequestError

# Enough for an object with as many optional properties as a schema may have.
PARSER_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=20_000)


class Constraint:
    """One reply's position in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        """Or has failed."""
        return self._matcher.is_stopped() or self._matcher.is_accepting()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def mask(self, logits: NDArray[np.float32]) -> None:
        """Set the logits of the tokens that cannot come next to -inf, in place."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _raise_if_failed(self._matcher)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little")
        np.putmask(logits, allowed == 0, -np.inf)

    def accept_all(self, tokens: list[int]) -> bool:
        """Returns whether the grammar allowed them."""
        return self._matcher.try_consume_tokens(tokens) == len(tokens)

    def accept(self, token: int) -> None:
        """A token that the mask forbade is reported by the next `mask`."""
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)


class Constraints:
    """Compiles grammars for one vocabulary, which is indexed on first use: that takes a second."""

    def __init__(
        self,
        pieces: Callable[[], list[bytes]],
        special_ids: Collection[int],
        end_ids: Sequence[int],
        tokenize: Callable[[bytes], list[int]],
    ) -> None:
        self._pieces = pieces
        self._special_ids = special_ids
        self._tokenize = tokenize
        self._end_ids = list(end_ids)
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: str) -> Constraint:
        if len(grammar) > limits.MAX_GRAMMAR_CHARS:
            raise too_large()
        matcher = LLMatcher(self._indexed(), grammar, log_level=0, limits=PARSER_LIMITS)
        matcher.compute_bitmask()  # some grammars only fail here, and it is better to know now
        _raise_if_failed(matcher)
        return Constraint(matcher)

    def tokens_of(self, text: str) -> list[int]:
        """As the middle of a reply, and with no special token."""
        return self._indexed().greedy_tokenize(text)

    def _indexed(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                ends = self._end_ids
                vocabulary = _Vocabulary(self._pieces(), self._special_ids, ends, self._tokenize)
                self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)
            return self._tokenizer


class _Vocabulary:
    """A tokenizer in the shape that llguidance reads."""

    ANCHOR = b"\x02"
    bos_token_id = None

    def __init__(
        self,
        pieces: list[bytes],
        special_ids: Collection[int],
        end_ids: Sequence[int],
        tokenize: Callable[[bytes], list[int]],
    ) -> None:
        self.tokens = pieces
        self.special_token_ids = sorted({*special_ids, *end_ids})
        self.eos_token_id = end_ids[0]
        self._tokenize = tokenize
        self._anchor_length = len(tokenize(self.ANCHOR))

    def __call__(self, text: bytes | str) -> list[int]:
        """Tokenize the middle of a text: SentencePiece would put a space before a beginning."""
        data = text.encode() if isinstance(text, str) else text
        return self._tokenize(self.ANCHOR + data)[self._anchor_length :]


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0][:300]
        raise RequestError(f"The schema cannot be enforced: {reason}", code="invalid_schema")
