"""A model's tokenizer. Safe to use from any thread."""

import ctypes
from functools import cached_property

import llama_cpp as llama
import numpy as np

from engine.protocol.tokens import Tokens, as_tokens

CONTROL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN


class Vocabulary:
    def __init__(self, model: llama.llama_model_p) -> None:
        handle = llama.llama_model_get_vocab(model)
        assert handle is not None
        self.handle = handle
        self.size = llama.llama_vocab_n_tokens(handle)
        self.ids = np.arange(self.size, dtype=np.int32)
        self.bos = llama.llama_vocab_bos(handle)
        self.eos = llama.llama_vocab_eos(handle)
        self.adds_bos = llama.llama_vocab_get_add_bos(handle)
        self.adds_eos = llama.llama_vocab_get_add_eos(handle)
        self.separator = llama.llama_vocab_sep(handle)
        self.adds_separator = llama.llama_vocab_get_add_sep(handle)
        self._pieces: dict[int, bytes] = {}

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool) -> Tokens:
        data = text.encode()
        count = -(len(data) // 2 + 16)
        while count < 0:  # a negative count is the room that the call needs
            tokens = np.empty(-count, np.int32)
            pointer = tokens.ctypes.data_as(llama.llama_token_p)
            count = llama.llama_tokenize(
                self.handle, data, len(data), pointer, len(tokens), add_special, parse_special
            )
        return tokens[:count].copy()

    def tokenize_midway(self, text: str) -> list[int]:
        """With special tokens, and without the space that some put before the start of a text."""
        anchor = len(self.tokenize("\x02", parse_special=True))
        tokens = self.tokenize(f"\x02{text}", parse_special=True)[anchor:].tolist()
        return [token for token in tokens if self.text(token) != " " or " " in text]

    def piece(self, token: int) -> bytes:
        """The token's bytes, with a control token spelled out."""
        if token not in self._pieces:
            size = -llama.llama_token_to_piece(self.handle, token, b"", 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            llama.llama_token_to_piece(self.handle, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def text(self, token: int) -> str:
        """The token as text. Empty for -1, which llama.cpp gives for a token the model lacks."""
        return self.piece(token).decode(errors="replace") if token >= 0 else ""

    def detokenize(self, tokens: Tokens) -> str:
        return b"".join(map(self.piece, tokens.tolist())).decode(errors="replace")

    @cached_property
    def control_tokens(self) -> frozenset[int]:
        return frozenset(self._having(CONTROL))

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """Control tokens and added ones, such as `<think>`, by their text."""
        special = self._having(CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED)
        return {text: token for token in special if (text := self.text(token))}

    def strips_left(self, token: int) -> bool:
        return bool(self._attributes[token] & llama.LLAMA_TOKEN_ATTR_LSTRIP)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        candidates = {*self.special_tokens.values(), self.eos} - {-1}
        return frozenset(t for t in candidates if llama.llama_vocab_is_eog(self.handle, t))

    @cached_property
    def suppressed_tokens(self) -> list[int]:
        """Tokens that the model's makers say must never be sampled."""
        count = ctypes.c_int32()
        tokens = llama.llama_vocab_get_suppress_tokens(self.handle, ctypes.pointer(count))
        return [int(tokens[i]) for i in range(count.value)] if tokens else []

    def infill_token(self, role: str) -> int | None:
        """The fill-in-the-middle token for `pre`, `suf`, `mid`, `rep` or `sep`."""
        token: int = getattr(llama, f"llama_vocab_fim_{role}")(self.handle)
        return token if token >= 0 else None

    @cached_property
    def _attributes(self) -> Tokens:
        return as_tokens([llama.llama_vocab_get_attr(self.handle, t) for t in range(self.size)])

    def _having(self, attributes: int) -> list[int]:
        return [int(token) for token in np.flatnonzero(self._attributes & attributes)]
