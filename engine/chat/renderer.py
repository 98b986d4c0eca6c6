"""Renders a chat once, though the gateway asks for its tokens as well as for its reply."""

import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

import orjson
from cachetools import LRUCache
from xxhash import xxh3_128_digest

from engine.chat.chat import Chat, Turn
from engine.chat.prompts import Prompts
from engine.chat.weights import parsed_bytes
from engine.llama.vocabulary import Vocabulary
from engine.models.templates.request import ChatRequest
from engine.protocol.errors import Json, RequestError
from engine.protocol.messages import opening
from engine.protocol.tokens import Tokens, common_prefix

REMEMBERED_BYTES = 32 * 2**20
ENTRY_OVERHEAD_BYTES = 4096
FRESH_SECONDS = 30  # a template may write the date and the time


class _Rendered(NamedTuple):
    turn: Turn
    time: float
    size: int


class Renderer:
    """Any thread but the decode thread may call it."""

    def __init__(self, template: str, vocabulary: Vocabulary, context: int) -> None:
        self.template = template
        bos, eos = vocabulary.text(vocabulary.bos), vocabulary.text(vocabulary.eos)
        self.chat = Chat(template, bos=bos, eos=eos, special=vocabulary.special_tokens)
        tried = self.chat.template
        self.prompts = Prompts(
            vocabulary, template, context, tried.frame, bool(tried.answer.opening)
        )
        self._recent = LRUCache[bytes, _Rendered](REMEMBERED_BYTES, lambda one: one.size)
        self._lock = threading.Lock()

    def turn(self, body: Json, scope: str, max_age: float = FRESH_SECONDS) -> Turn:
        if not self.template:
            message = "This model has no chat template. Give it one with --chat-template-file."
            raise RequestError(message, param="messages")
        # The scope is in the key, since how fast a chat renders must not reveal who else sent it.
        asked = orjson.dumps([scope, *map(body.get, ChatRequest.model_fields)])
        key, now = xxh3_128_digest(asked), time.monotonic()
        with self._lock:
            if (known := self._recent.get(key)) and now - known.time <= max_age:
                return known.turn
        match body:
            case {"messages": list(messages)}:  # quoting and rendering megabytes takes seconds too
                contents = [m.get("content") for m in messages if isinstance(m, dict)]
                self.prompts.refuse_if_hopeless(contents, "messages")
        turn = self.chat.prepare(body, self.prompts.quote)
        schemas = orjson.dumps([turn.shape.tools, turn.shape.answer_schema])
        size = sys.getsizeof(turn.prompt) + parsed_bytes(schemas) + ENTRY_OVERHEAD_BYTES
        with self._lock, suppress(ValueError):  # larger than the whole cache
            self._recent[key] = _Rendered(turn, now, size)
        return turn

    def tokens(self, body: Json, scope: str, max_age: float = FRESH_SECONDS) -> Tokens:
        return self.prompts.chat(self.turn(body, scope, max_age).prompt, scope)

    def system_length(self, body: Json, prompt: Tokens, scope: str) -> int:
        """How many of the prompt's tokens are its system prompt and its tools."""
        return common_prefix(prompt, self.tokens(opening(body, "\0"), scope))

    def next_history(self, body: Json, turn: Turn, reply: Json, scope: str) -> Tokens:
        """The tokens that the next turn's prompt will begin with, whatever it asks."""
        known = self.chat.next_opening(body, turn, reply, self.prompts.quote)
        first, second = (self.prompts.chat(known + text, scope) for text in "ab")
        return first[: common_prefix(first, second)]
