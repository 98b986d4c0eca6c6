"""Turns a request into the hashes that the index knows, with no call to a backend on a warm turn.

Workers report the token blocks they hold, so a turn is looked up by the blocks of the turn before
it, which were worked out after that one was answered. For other servers the gateway keeps the
books itself. There a conversation is the token blocks of its first request, which it may share
with others, followed by one mark for each request it has made.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import orjson
from cachetools import LRUCache

from engine.protocol.blocks import BlockHash, Chain, chain, link, root_hash
from engine.protocol.errors import Json, RequestError
from engine.protocol.tokens import Tokens
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.request.budget import is_large
from gateway.request.calls import Call
from gateway.request.conversation import Outline
from gateway.state.fingerprint import NO_FINGERPRINT, Fingerprint

REMEMBERED_BLOCKS = 250_000
TOKENIZE_SECONDS = 10
LONGEST_BYTES = 2**23  # past any context, so such a chat is not looked up
MOST_HASHED_TOKENS = 2**20
USUAL_TOKENS_PER_BYTE = 0.3


class _Known(NamedTuple):
    blocks: Chain
    tokens: int


class Fingerprints:
    def __init__(self) -> None:
        self._known = LRUCache[BlockHash, _Known](REMEMBERED_BLOCKS, lambda k: len(k.blocks) + 32)
        self._homes = LRUCache[BlockHash, str](REMEMBERED_BLOCKS // 32)
        self._learning: dict[BlockHash, asyncio.Task[_Known]] = {}

    async def of(
        self, call: Call, outline: Outline | None, backend: Backend, scope: str
    ) -> Fingerprint:
        if not call.generates:
            return NO_FINGERPRINT
        root = _root(call, backend, scope)
        if outline and outline.sizes[-1] > LONGEST_BYTES:
            return Fingerprint([], int(outline.sizes[-1] * USUAL_TOKENS_PER_BYTE))
        if outline is None:
            text = [call.body.get(key) for key in ("input_extra", "input_prefix", "prompt")]
            tokens = await _tokens(backend, call.body, scope)
            return Fingerprint(
                *_hashed(root, _stand_in(orjson.dumps(text)) if tokens is None else tokens)
            )

        *earlier, last = outline.requests
        if not backend.driver.reports_blocks:
            first = outline.requests[0]
            known = await self._learn(call, outline, first, backend, scope)
            ends = [min(part + 1, last) for part in outline.requests]  # with the reply to each
            sizes = [_estimate(known, outline, first, end) for end in ends]
            marks = [link(root, outline.hashes[part]) for part in outline.requests]
            return Fingerprint(known.blocks + marks, sizes[-1], sizes)

        previous = link(root, outline.hashes[earlier[-1] if earlier else 0])
        if before := self._known.get(previous):
            replied = _estimate(before, outline, earlier[-1], earlier[-1] + 1)
            home = (self._homes.get(previous), replied)
            return Fingerprint(
                before.blocks, _estimate(before, outline, earlier[-1], last), home=home
            )
        return Fingerprint(*await self._learn(call, outline, last, backend, scope))

    def remember(self, call: Call, outline: Outline, backend: Backend, scope: str) -> None:
        """Work out this request's blocks in the background, for the next turn to be found by."""
        if backend.driver.reports_blocks and outline.sizes[-1] <= LONGEST_BYTES:
            root = _root(call, backend, scope)
            self._homes[link(root, outline.hashes[-1])] = backend.owner
            self._learn(call, outline, len(outline.parts) - 1, backend, scope, is_awaited=False)

    def _learn(
        self,
        call: Call,
        outline: Outline,
        part: int,
        backend: Backend,
        scope: str,
        *,
        is_awaited: bool = True,
    ) -> Awaitable[_Known]:
        """The blocks of the request that ended with `part`."""
        root = _root(call, backend, scope)
        key = link(root, outline.hashes[part])

        async def learn() -> _Known:
            body = call.body | {"messages": call.body["messages"][:part]}
            tokens = await _tokens(backend, body, scope)
            if tokens is None:
                return _hashed(root, _stand_in(b"".join(outline.parts[: part + 1])))
            known = _hashed(root, tokens)
            with suppress(ValueError):  # larger than the whole cache
                self._known[key] = known
            return known

        if known := self._known.get(key):
            done = asyncio.get_running_loop().create_future()
            done.set_result(known)
            return done
        if is_awaited and is_large():  # it must not outlive the request, which pays for its memory
            return learn()
        if key not in self._learning:
            self._learning[key] = asyncio.create_task(learn())
            self._learning[key].add_done_callback(lambda _: self._learning.pop(key))
        return asyncio.shield(self._learning[key])


def _root(call: Call, backend: Backend, scope: str) -> BlockHash:
    adapters = backend.profile.props.get("warmslot", {}).get("adapters")
    return root_hash(backend.profile.identity, scope, call.body, adapters)


async def _tokens(backend: Backend, body: Json, scope: str) -> Tokens | None:
    """None if they cannot be had. If the request is at fault, its backend will say so."""
    if backend.driver.tokenizer and backend.is_up:
        with suppress(RequestError, BackendError, TimeoutError):
            async with asyncio.timeout(TOKENIZE_SECONDS):
                return await backend.driver.tokenizer.tokens(body, scope)
    return None


def _stand_in(text: bytes) -> Tokens:
    """Four bytes of text for each token, where there is no tokenizer to ask."""
    return np.frombuffer(text, np.int32, len(text) // 4)


def _hashed(root: BlockHash, tokens: Tokens) -> _Known:
    return _Known(chain(root, tokens[:MOST_HASHED_TOKENS]), len(tokens))


def _estimate(known: _Known, outline: Outline, known_part: int, part: int) -> int:
    size = outline.sizes[known_part]
    # In a short prompt, the template's own tokens would swamp the ratio.
    tokens_per_byte = known.tokens / size if size > 1024 else USUAL_TOKENS_PER_BYTE
    return known.tokens + int((outline.sizes[part] - size) * tokens_per_byte)
