"""llama.cpp's own samplers, applied to a row of logits."""

from __future__ import annotations  # the bindings define some types only for type checkers

import ctypes
import weakref
from collections.abc import Callable, Iterator

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from engine.llama import library
from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import RequestError
from engine.protocol.options import SamplingOptions
from engine.protocol.tokens import Logits, Tokens

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
MIROSTAT_SAMPLE_SIZE = 100


class _NativeSampler:
    def __init__(self, handle: llama.llama_sampler_p) -> None:
        self._handle = handle
        # The process frees everything at exit, possibly after the library has been unloaded.
        weakref.finalize(self, llama.llama_sampler_free, handle).atexit = False

    def accept(self, token: int) -> None:
        llama.llama_sampler_accept(self._handle, token)

    def _apply(self, ids: Tokens, logits: Logits) -> tuple[NDArray[np.void], int]:
        """Returns the candidates as the sampler left them, and the token that it chose, or -1."""
        candidates = np.zeros(len(ids), CANDIDATE)
        candidates["id"], candidates["logit"] = ids, logits
        data = candidates.ctypes.data_as(llama.llama_token_data_p)
        array = llama.llama_token_data_array(data=data, size=len(ids), selected=-1, sorted=False)
        llama.llama_sampler_apply(self._handle, ctypes.pointer(array))
        # A sampler may move the start of the array, as well as its end.
        moved = ctypes.addressof(array.data[0]) - ctypes.addressof(data.contents)
        left = candidates[moved // CANDIDATE.itemsize :][: array.size]
        return left, int(left["id"][array.selected]) if array.selected >= 0 else -1


class SamplerChain(_NativeSampler):
    def __init__(
        self, vocabulary: Vocabulary, options: SamplingOptions, seed: int, context: int
    ) -> None:
        super().__init__(llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params()))
        for sampler in _samplers(vocabulary, options, seed, context):
            llama.llama_sampler_chain_add(self._handle, sampler)
        self._ids = vocabulary.ids
        self.candidates: NDArray[np.void] = np.zeros(0, CANDIDATE)
        """Those that the last token was drawn from."""

    def choose(self, logits: Logits) -> int:
        self.candidates, token = self._apply(self._ids, logits)
        return token


class Gbnf(_NativeSampler):
    """A GBNF grammar. Accepting a token that it forbids would kill the process."""

    def __init__(self, vocabulary: Vocabulary, grammar: str) -> None:
        library.take_error()
        handle = llama.llama_sampler_init_grammar(vocabulary.handle, grammar.encode(), b"root")
        if not handle:
            reason = library.take_error()
            raise RequestError(f"grammar: failed to parse: {reason}", param="grammar")
        super().__init__(handle)
        self._ids = vocabulary.ids
        self._one = np.zeros(1, CANDIDATE)
        data = self._one.ctypes.data_as(llama.llama_token_data_p)
        self._only_one = ctypes.pointer(
            llama.llama_token_data_array(data=data, size=1, selected=-1)
        )

    def allows(self, token: int) -> bool:
        self._one[0] = token, 0, 0
        llama.llama_sampler_apply(self._handle, self._only_one)
        return bool(self._one.item(0)[1] == 0)

    def forbidden(self) -> NDArray[np.bool_]:
        candidates, _ = self._apply(self._ids, np.zeros(len(self._ids), np.float32))
        return np.isneginf(candidates["logit"])


def _samplers(
    vocabulary: Vocabulary, o: SamplingOptions, seed: int, context: int
) -> Iterator[llama.llama_sampler_p]:
    """The chain that llama-server would build."""
    if o.mirostat:
        yield llama.llama_sampler_init_temp(o.temperature)
        tuning = (seed, o.mirostat_tau, o.mirostat_eta)
        if o.mirostat == 1:
            yield llama.llama_sampler_init_mirostat(vocabulary.size, *tuning, MIROSTAT_SAMPLE_SIZE)
        else:
            yield llama.llama_sampler_init_mirostat_v2(*tuning)
        return

    breakers = [text.encode() for text in o.dry_sequence_breakers]
    makers: dict[str, Callable[[], llama.llama_sampler_p]] = {
        "penalties": lambda: llama.llama_sampler_init_penalties(
            vocabulary.size,
            look_back(o.repeat_last_n, context),
            o.repeat_penalty,
            o.frequency_penalty,
            o.presence_penalty,
        ),
        "dry": lambda: llama.llama_sampler_init_dry(
            vocabulary.handle,
            o.dry_multiplier,
            o.dry_base,
            o.dry_allowed_length,
            look_back(o.dry_penalty_last_n, context),
            (ctypes.c_char_p * len(breakers))(*breakers),
            len(breakers),
        ),
        "top_n_sigma": lambda: llama.llama_sampler_init_top_n_sigma(o.top_n_sigma),
        "top_k": lambda: llama.llama_sampler_init_top_k(o.top_k),
        "typ_p": lambda: llama.llama_sampler_init_typical(o.typical_p, o.min_keep),
        "top_p": lambda: llama.llama_sampler_init_top_p(o.top_p, o.min_keep),
        "min_p": lambda: llama.llama_sampler_init_min_p(o.min_p, o.min_keep),
        "xtc": lambda: llama.llama_sampler_init_xtc(
            o.xtc_probability, o.xtc_threshold, o.min_keep, seed
        ),
        "temperature": lambda: llama.llama_sampler_init_temp_ext(
            o.temperature, o.dynatemp_range, o.dynatemp_exponent
        ),
    }
    yield from (makers[name]() for name in o.samplers if name in makers)
    if "adaptive_p" in o.samplers:
        yield llama.llama_sampler_init_adaptive_p(o.adaptive_target, o.adaptive_decay, seed)
    else:
        yield llama.llama_sampler_init_dist(seed)


def look_back(last_n: int, context: int) -> int:
    """-1 means the whole context. The samplers allocate by this number, so it is capped."""
    return context if last_n < 0 else min(last_n, context)
