"""From a row of logits to the next token of one reply."""

import math
import secrets
from array import array
from operator import methodcaller

import numpy as np

from engine.chat import Constraint
from engine.chat.watching import CallWatch
from engine.llama.samplers import SamplerChain, look_back
from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import RequestError
from engine.protocol.options import SamplingOptions
from engine.protocol.tokens import NO_TOKENS, Logits, Tokens, as_tokens
from engine.sampling.gbnf import Grammar
from engine.scheduler.reports import Logprobs

RANDOM_SEED = 0xFFFFFFFF  # llama.cpp's spelling of -1
SHORT_MEMORY = 256  # tokens, which the penalties are told in no time

Biases = tuple[Tokens, Logits]


class Sampler:
    def __init__(
        self,
        vocabulary: Vocabulary,
        options: SamplingOptions,
        prompt: Tokens,
        *,
        context: int,
        biases: Biases,
        choice: int = 0,
        constraint: Constraint | CallWatch | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        """A `Constraint` is copied, so that a request's replies can all be given the same one."""
        self._constraint = constraint
        self._grammar = grammar
        self._biased, self._biases = biases
        self._chain: SamplerChain | None = None
        history = NO_TOKENS
        if _has_penalties(options):
            spans = (options.repeat_last_n, options.dry_penalty_last_n)
            remembered = max(look_back(span, context) for span in spans)
            history = prompt[max(0, len(prompt) - remembered) :]
        seed = _seed(options.seed, choice)
        prepare = methodcaller("_prepare", vocabulary, options, seed, context, history)
        # What takes long or much memory waits for the first token, since a slot may be far off.
        is_heavy = options.dry_multiplier or len(history) > SHORT_MEMORY
        self._unprepared = prepare if is_heavy or isinstance(constraint, Constraint) else None
        if not self._unprepared:
            prepare(self)

    @property
    def is_constrained(self) -> bool:
        """llguidance's own limits keep a mask to tens of milliseconds."""
        held = self._constraint
        return held.is_active if isinstance(held, CallWatch) else held is not None

    @property
    def may_take_seconds(self) -> bool:
        return bool(self._grammar or self._unprepared)

    def _prepare(
        self,
        vocabulary: Vocabulary,
        options: SamplingOptions,
        seed: int,
        context: int,
        history: Tokens,
    ) -> None:
        self._unprepared = None
        if isinstance(self._constraint, Constraint):
            self._constraint = self._constraint.copy()
        if not _is_argmax(options):
            self._chain = SamplerChain(vocabulary, options, seed, context)
            for token in history.tolist():
                self._chain.accept(token)

    def sample(self, logits: Logits) -> int:
        """Choose a token and remember it. Overwrites `logits`."""
        if self._unprepared:
            self._unprepared(self)
        if len(self._biased):
            logits[self._biased] += self._biases
        if self._constraint:
            self._constraint.mask(logits)
        token = self._choose(logits)
        if self._grammar:
            token = self._obey(self._grammar, token, logits)
        if self._constraint:
            self._constraint.accept(token)
        if self._chain:
            self._chain.accept(token)
        return token

    def describe_draw(self, token: int, alternatives: int) -> Logprobs:
        """The odds that the samplers gave the last token and its rivals."""
        ids, odds = as_tokens([token]), np.ones(1, np.float32)
        if self._chain:
            left = self._chain.candidates[self._chain.candidates["p"] > 0]
            ids, odds = left["id"], np.minimum(left["p"], 1)
        logprobs = np.log(odds)
        top = _likeliest(logprobs, alternatives)
        return _packed(token, float(logprobs[ids == token].sum()), ids[top], logprobs[top])

    def _choose(self, logits: Logits) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits.item(best)):
            raise RequestError("No token is allowed by the grammar, logit_bias and ignore_eos.")
        token = self._chain.choose(logits) if self._chain else best
        # Extreme settings can overflow a sampler into choosing a token that was ruled out.
        return token if token >= 0 and math.isfinite(logits.item(token)) else best

    def _obey(self, grammar: Grammar, token: int, logits: Logits) -> int:
        if (forbidden := grammar.forbidden_with(token)) is not None:
            logits[forbidden] = -np.inf
            token = self._choose(logits)
        grammar.accepted.append(token)
        return token


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    result: Logits = shifted - np.log(np.exp(shifted).sum())
    return result


def describe(logprobs: Logits, token: int, alternatives: int) -> Logprobs:
    top = _likeliest(logprobs, alternatives)
    return _packed(token, float(logprobs[token]), top, logprobs[top])


def _packed(token: int, logprob: float, rivals: Tokens, logprobs: Logits) -> Logprobs:
    return Logprobs(token, logprob, array("i", rivals.tobytes()), array("f", logprobs.tobytes()))


def _likeliest(logprobs: Logits, count: int) -> Tokens:
    count = min(count, len(logprobs))
    top = np.argpartition(logprobs, -count)[-count:] if count else NO_TOKENS
    return top[np.argsort(-logprobs[top], kind="stable")].astype(np.int32)


def _has_penalties(o: SamplingOptions) -> bool:
    return bool(
        o.repeat_penalty != 1 or o.presence_penalty or o.frequency_penalty or o.dry_multiplier
    )


def _is_argmax(o: SamplingOptions) -> bool:
    """Whether the chain could only ever pick the likeliest token."""
    may_drop_the_best = o.xtc_probability > 0 or o.typical_p < 1 or _has_penalties(o)
    is_cold = o.temperature <= 0 and o.dynatemp_range <= 0 and "temperature" in o.samplers
    return is_cold and not may_drop_the_best


def _seed(seed: int, choice: int) -> int:
    if seed in (-1, RANDOM_SEED):
        return secrets.randbelow(RANDOM_SEED)
    return (seed + choice) % RANDOM_SEED


def biases_of(vocabulary: Vocabulary, options: SamplingOptions) -> Biases:
    biases: dict[int, float] = {}
    for target, bias in options.logit_bias:
        if isinstance(target, str):
            tokens = vocabulary.tokenize(target, parse_special=False).tolist()
        elif 0 <= target < vocabulary.size:
            tokens = [target]
        else:
            message = f"logit_bias: the model has no token {target}; it has {vocabulary.size}"
            raise RequestError(message, param="logit_bias")
        for token in tokens:
            biases[token] = biases.get(token, 0.0) + (-np.inf if bias is False else bias)
    banned = [*vocabulary.suppressed_tokens, *(vocabulary.end_tokens if options.ignore_eos else ())]
    biases |= dict.fromkeys(banned, -np.inf)
    return as_tokens(list(biases)), np.array(list(biases.values()), np.float32)
