"""From text to tokens, so that only a template can put a special token into a chat prompt."""

import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from cachetools import LRUCache

from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import ContextOverflowError, RequestError, invalid
from engine.protocol.tokens import Tokens, as_tokens

SEGMENT_BYTES = 40 * 2**20
COMPLETION_BYTES = 8 * 2**20
LARGEST_REMEMBERED_BYTES = 4 * 2**20
ENTRY_OVERHEAD_BYTES = 512
CHARACTERS_PER_TOKEN_AT_MOST = 16
MAX_TOKENIZED_CHARACTERS = 16 * 2**20  # llama.cpp needs 40 bytes for each, and cannot be stopped


class Prompts:
    """Tokenizes one segment at a time, from special token to special token, and remembers each.

    `quote` breaks up special-token text in a client's strings with a secret mark before the
    template sees them. `chat` splits the rendered prompt at the special tokens that are left,
    and then takes the marks out.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: str,
        context: int,
        frame: str = "",
        has_headers: bool = False,
    ) -> None:
        """`frame` is one rendered message. With `has_headers`, a reply's parts are messages too."""
        self._vocabulary = vocabulary
        self._context = context
        self.ample_characters = max(2**20, context * CHARACTERS_PER_TOKEN_AT_MOST)
        """Enough of a text to fill the context."""
        special = vocabulary.special_tokens
        self._control = {text: t for text, t in special.items() if t in vocabulary.control_tokens}
        # llama.cpp parses added tokens in any text. Those that the template uses are structure.
        structural = [
            text for text in special.keys() - self._control if text[0] in "<[" and text in template
        ]
        self._control_pattern = _any_of(self._control)
        self._structural_pattern = _any_of(structural)
        delimiters = [text for text in structural if text in frame]
        # A model writes its own `<think>` tags, and templates look for them in its replies.
        self._reply_pattern = _any_of(structural if has_headers else delimiters)
        self._mark, self._split_mark = secrets.token_hex(8), secrets.token_hex(8)
        self._boundary_ids = as_tokens([special[text] for text in (*self._control, *delimiters)])
        self._remembered = _remembering(self._segment, SEGMENT_BYTES)
        # The gateway asks for a prompt's tokens just before it sends the prompt.
        self._recent_completion = _remembering(
            lambda text, scope: vocabulary.tokenize(text, add_special=True, parse_special=True),
            COMPLETION_BYTES,
        )

    def quote(self, value: Any, *, is_reply: bool = False) -> Any:
        if isinstance(value, str):
            text = _break_up(self._control_pattern, value, self._mark)
            pattern = self._reply_pattern if is_reply else self._structural_pattern
            return _break_up(pattern, text, self._split_mark)
        if isinstance(value, list | tuple):
            return [self.quote(item, is_reply=is_reply) for item in value]
        if isinstance(value, dict):
            is_reply = is_reply or value.get("role") == "assistant"
            return {self.quote(k): self.quote(v, is_reply=is_reply) for k, v in value.items()}
        return value

    def unquote(self, prompt: str) -> str:
        return prompt.replace(self._mark, "").replace(self._split_mark, "")

    def chat(self, prompt: str, scope: str) -> Tokens:
        self.refuse_if_hopeless(prompt, "messages")
        _check_length([prompt], "messages")
        vocabulary = self._vocabulary
        parts = [self._remembered(lead, text, scope) for lead, text in self._segments(prompt)]
        tokens = np.concatenate(parts)
        if vocabulary.adds_bos and tokens[:1].tolist() != [vocabulary.bos]:
            return np.concatenate([as_tokens([vocabulary.bos]), tokens])
        return tokens

    def raw(
        self, prompt: Any, param: str, *, add_special: bool, parse_special: bool = True
    ) -> Tokens:
        """A string, or a list of strings and token ids. Here the client writes special tokens."""
        if not isinstance(prompt, str | list):
            raise RequestError(f"{param}: must be a string or a list of token ids", param=param)
        items = [prompt] if isinstance(prompt, str) else prompt
        _check_length(items, param)
        parts: list[Tokens] = []
        ids: list[int] = []
        for item in items:
            if isinstance(item, str):
                is_first = not (parts or ids)
                text = self._vocabulary.tokenize(
                    item, add_special=add_special and is_first, parse_special=parse_special
                )
                parts += [as_tokens(ids), text] if ids else [text]
                ids = []
            elif type(item) is int and 0 <= item < self._vocabulary.size:
                ids.append(item)
            else:
                last = self._vocabulary.size - 1
                message = (
                    f"{param}: holds something that is neither text nor a token id from 0 to {last}"
                )
                raise RequestError(message, param=param)
        return np.concatenate([*parts, as_tokens(ids)])

    def completion(self, prompt: Any, scope: str, *, may_truncate: bool) -> Tokens:
        if not may_truncate:
            self.refuse_if_hopeless(prompt, "prompt")
        if not isinstance(prompt, str):
            return self.raw(prompt, "prompt", add_special=True)
        _check_length([prompt], "prompt")
        return self._recent_completion(prompt, scope)

    def refuse_if_hopeless(self, prompt: Any, param: str) -> None:
        """Megabytes take seconds to tokenize. If their start overflows, estimate the rest."""
        items = prompt if isinstance(prompt, list) else [prompt]
        text = "".join([item for item in items if isinstance(item, str)])
        sample = self.ample_characters
        if len(text) > 2 * sample:
            count = len(self._vocabulary.tokenize(text[:sample], parse_special=True))
            if count > self._context:
                raise ContextOverflowError(count * len(text) // sample, self._context, param)

    def boundaries(self, tokens: Tokens) -> list[int]:
        """The positions of the tokens that begin and end messages."""
        return [int(at) for at in np.flatnonzero(np.isin(tokens, self._boundary_ids))]

    def _segments(self, prompt: str) -> Iterator[tuple[str, str]]:
        """Each control token's text with the text after it."""
        lead, start = "", 0
        for match in self._control_pattern.finditer(prompt):
            text = prompt[start : match.start()]
            strips = self._vocabulary.strips_left(self._control[match[0]])
            yield lead, text.rstrip(" \t\n\r\v\f") if strips else text
            lead, start = match[0], match.end()
        yield lead, prompt[start:]

    def _segment(self, lead: str, text: str, scope: str) -> Tokens:
        # `scope` only keys the memory: how fast a text tokenizes must not reveal who else sent it.
        tokenize = self._vocabulary.tokenize
        if self._mark not in text and self._split_mark not in text:
            return tokenize(lead + text, parse_special=True)
        pieces = text.replace(self._mark, "").split(self._split_mark)
        head = as_tokens([self._control[lead]] if lead else [])
        return np.concatenate([head, *(tokenize(piece, parse_special=False) for piece in pieces)])


def _check_length(items: list[Any], param: str) -> None:
    if sum(len(item) for item in items if isinstance(item, str)) > MAX_TOKENIZED_CHARACTERS:
        raise invalid(param, f"at most {MAX_TOKENIZED_CHARACTERS} characters can be tokenized")


def _remembering(tokenize: Callable[..., Tokens], budget: int) -> Callable[..., Tokens]:
    known = LRUCache[tuple[str, ...], tuple[Tokens, int]](budget, lambda entry: entry[1])
    lock = threading.Lock()

    def remembered(*texts: str) -> Tokens:
        with lock:
            if entry := known.get(texts):
                return entry[0]
        tokens = tokenize(*texts)
        size = sum(map(sys.getsizeof, texts)) + tokens.nbytes + ENTRY_OVERHEAD_BYTES
        if size <= LARGEST_REMEMBERED_BYTES:
            with lock:
                known[texts] = tokens, size
        return tokens

    return remembered


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _break_up(pattern: re.Pattern[str], text: str, mark: str) -> str:
    found = 1
    while found:  # again, for matches that overlapped
        text, found = pattern.subn(lambda match: match[0][0] + mark + match[0][1:], text)
    return text
