"""Reads a reply of any size a step at a time, leaving its bulk unparsed.

Parsed, log-probabilities take eight times their size. The gateway only passes them on.
"""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any

import orjson

from engine.protocol.web import Tally
from gateway.request.budget import aside, hold_reply

SMALL_BYTES = 2**18
STEP_BYTES = 2**16
# No string can contain this, since its quotes would be escaped.
BULK = re.compile(rb'[,{] ?"(?:top_logprobs|top_probs|embedding)": ?(?=\[[^\[])')
LONGEST_OPENING = 32
_PLAIN = rb'[^\[\]"]++|"(?:[^"\\]++|\\.)*+"'
BALANCED = re.compile(rb"(?:%s|\[(?:%s)*+\])*+" % (_PLAIN, _PLAIN))
FRAGMENT_BYTES = 256  # what one costs beside its text


async def read(parts: AsyncIterator[bytes], *, keeps_bulk: bool) -> Any:
    """With `keeps_bulk`, the lists that `BULK` opens past SMALL_BYTES are `orjson.Fragment`s."""
    cutter, size = Cutter(), 0
    async for part in parts:
        if (size := size + len(part)) > SMALL_BYTES and keeps_bulk:
            cutter.feed(part)
        else:
            cutter.keep(part)
        if size > STEP_BYTES:
            await asyncio.sleep(0)
    return await aside(cutter.parsed)


class Cutter:
    def __init__(self) -> None:
        self._mark = secrets.token_hex(8)
        self._rest = bytearray()
        """The reply, with a mark in the place of each fragment."""
        self._fragments: list[orjson.Fragment] = []
        self._unread = b""
        self._begun: list[bytes] = []
        self._depth = 0

    def keep(self, text: bytes) -> None:
        hold_reply(Tally.of(text).memory)
        self._rest += text

    def feed(self, part: bytes) -> None:
        data, at, kept = self._unread + part, 0, []
        while True:
            if not self._depth:
                if not (found := BULK.search(data, at)):
                    end = max(at, len(data) - LONGEST_OPENING)
                    kept.append(data[at:end])
                    at = end
                    break
                kept.append(b'%s{"%s":0}' % (data[at : found.end()], self._mark.encode()))
                at, self._begun, self._depth = found.end() + 1, [b"["], 1
            at = self._follow_bulk(data, at)
            if self._depth:
                break
        self._unread = data[at:]
        self.keep(b"".join(kept))

    def parsed(self) -> Any:
        """Raises JSONDecodeError, also if the reply ends within a fragment."""
        whole = orjson.loads(self._rest + self._unread)
        return self._restored(whole, iter(self._fragments)) if self._fragments else whole

    def _follow_bulk(self, data: bytes, start: int) -> int:
        """Goes to the end of the list, or else as far as no string is cut in two."""
        at = start
        while self._depth and (balanced := BALANCED.match(data, at)):
            at = balanced.end()
            if (bracket := data[at : at + 1]) not in (b"[", b"]"):
                break
            self._depth += 1 if bracket == b"[" else -1
            at += 1
        hold_reply(at - start + FRAGMENT_BYTES)
        self._begun.append(data[start:at])
        if not self._depth:
            self._fragments.append(orjson.Fragment(b"".join(self._begun)))
        return at

    def _restored(self, value: Any, fragments: Iterator[orjson.Fragment]) -> Any:
        if isinstance(value, list):
            return [self._restored(item, fragments) for item in value]
        if not isinstance(value, dict):
            return value
        if self._mark in value:
            return next(fragments)
        return {key: self._restored(item, fragments) for key, item in value.items()}
