"""Turns a stream of the model's plain text into thinking, content and calls, as the engine does."""

import asyncio
from collections.abc import Callable, Iterator

from engine.models.templates.parser import ReplyParser
from engine.models.templates.reply import ReplyShape
from engine.protocol.errors import Json


class Parsing:
    def __init__(
        self,
        shape: ReplyShape,
        *,
        is_slow: bool,
        repeated: str = "",
        as_chat: Callable[[Json], Json] = dict,
    ) -> None:
        """`repeated` is the end of the prompt, with which the server's text may begin."""
        self._as_chat = as_chat
        self._shape = shape
        self._repeated = repeated
        self._is_slow = is_slow
        self._introduced: set[int] = set()
        self._parsers: dict[int, ReplyParser] = {}

    async def parsed(self, chunks: list[Json]) -> list[Json]:
        parsed = (new for chunk in chunks for new in self._chunks(self._as_chat(chunk)))
        return await asyncio.to_thread(list, parsed) if self._is_slow else list(parsed)

    def _chunks(self, chunk: Json) -> Iterator[Json]:
        if not chunk["choices"]:
            yield chunk
        for choice in chunk["choices"]:
            blank: Json = {"index": choice["index"], "finish_reason": None, "delta": {}}
            for part in self._parts(choice, is_progress="prompt_progress" in chunk):
                yield chunk | {"choices": [blank | part]}

    def _parts(self, choice: Json, *, is_progress: bool) -> Iterator[Json]:
        index, reason = choice["index"], choice["finish_reason"]
        if is_progress or index not in self._introduced:
            self._introduced.add(index)
            yield {"delta": {"role": "assistant", "content": None}}
        text = choice["delta"].get("content")
        if text and index not in self._parsers:
            self._parsers[index], text = ReplyParser(self._shape), text.removeprefix(self._repeated)
        parser = self._parsers.get(index) or ReplyParser(self._shape)
        deltas = parser.feed(text or "")
        if choice.get("logprobs"):
            yield {"delta": deltas.pop(0) if deltas else {}, "logprobs": choice["logprobs"]}
        if reason:
            deltas += parser.finish(is_cut_short=reason != "stop")
        yield from ({"delta": delta} for delta in deltas)
        if reason:
            has_called = parser.called_tools and reason == "stop"
            yield {"finish_reason": "tool_calls" if has_called else reason}
