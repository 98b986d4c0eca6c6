"""A prompt's tokens, from the template and the tokenizer of the server that will compute it."""

import re
from contextlib import suppress
from typing import Protocol

import numpy as np
import orjson
from cachetools import LRUCache
from xxhash import xxh3_128_digest

from engine.protocol.errors import Json, RequestError
from engine.protocol.settings import SCOPE_HEADER
from engine.protocol.tokens import NO_TOKENS, Tokens, as_tokens
from gateway.backends.client import Client
from gateway.request.budget import aside
from gateway.request.calls import Post
from gateway.request.conversation import has_media, text_of

REMEMBERED_TOKENS = 4_000_000
MOST_CHARACTERS, MOST_SEGMENTS = 2**21, 4096  # or splitting would hold up the loop
SAMPLE_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class Tokenizer(Protocol):
    async def tokens(self, body: Json, scope: str) -> Tokens:
        """For a chat or a completion. Raises RequestError for what it cannot tokenize."""


class WorkerTokenizer:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def tokens(self, body: Json, scope: str) -> Tokens:
        data, headers = orjson.dumps(body), {SCOPE_HEADER: scope}
        async with self._client.open("POST", "/prompt-tokens", data, headers=headers) as response:
            return np.frombuffer(await response.read(), "<i4").astype(np.int32)


class SegmentTokenizer:
    """For llama-server. Text is split before special tokens, where no token can span the split."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._segments = LRUCache[bytes, Tokens](REMEMBERED_TOKENS, lambda part: len(part) + 64)
        self._splitters: dict[str, int] | None = None

    async def tokens(self, body: Json, scope: str) -> Tokens:
        if "messages" in body:
            text = (await self._post("/apply-template", await aside(_without_media, body)))[
                "prompt"
            ]
        else:
            text = body.get("prompt")
        if isinstance(text, list) and await aside(_are_tokens, text):
            return as_tokens(text)
        if not isinstance(text, str) or "input_prefix" in body:
            raise RequestError("prompt: this form cannot be tokenized in advance", param="prompt")
        return await self._by_segment(text, scope)

    async def _by_segment(self, text: str, scope: str) -> Tokens:
        if self._splitters is None:
            self._splitters = await self._find_splitters()
        pattern = "|".join(map(re.escape, self._splitters)) or "(?!)"
        # The first segment, even if it is empty, is the one that gets the BOS token.
        is_long = len(text) > MOST_CHARACTERS
        texts = [] if is_long else re.split(f"(?={pattern})", text, maxsplit=MOST_SEGMENTS)
        if not 0 < len(texts) <= MOST_SEGMENTS:
            return await self._tokenize(text, add_special=True)
        keys = [xxh3_128_digest(f"{scope}{n == 0}{part}".encode()) for n, part in enumerate(texts)]
        found = [self._segments.get(key) for key in keys]
        new = [n for n, tokens in enumerate(found) if tokens is None]
        if new:
            joined = await self._tokenize("".join(texts[n] for n in new), add_special=new[0] == 0)
            starts = np.flatnonzero(np.isin(joined, list(self._splitters.values())))
            parts = np.split(joined, starts)[new[0] != 0 :]
            if len(parts) != len(new):  # one special token's text lay inside another's
                return await self._tokenize(text, add_special=True)
            for n, tokens in zip(new, parts, strict=True):
                found[n] = tokens
                with suppress(ValueError):  # larger than the whole cache
                    self._segments[keys[n]] = tokens.copy()
        return np.concatenate([NO_TOKENS, *(tokens for tokens in found if tokens is not None)])

    async def _tokenize(self, text: str, *, add_special: bool) -> Tokens:
        answer = await self._post("/tokenize", {"content": text, "add_special": add_special})
        return as_tokens(answer["tokens"])

    async def _find_splitters(self) -> dict[str, int]:
        """The template's tokens that disappear when special tokens are not parsed."""
        text = (await self._post("/apply-template", {"messages": SAMPLE_CHAT}))["prompt"]
        parsed = await self._post("/tokenize", {"content": text, "with_pieces": True})
        plain = await self._post("/tokenize", {"content": text, "parse_special": False})
        excluded = {*plain["tokens"], *(await self._tokenize("", add_special=True)).tolist()}
        return {
            token["piece"]: token["id"]
            for token in parsed["tokens"]
            if token["id"] not in excluded and re.fullmatch(r"<.+>|\[.+\]", str(token["piece"]))
            if isinstance(token["piece"], str)
        }


def _are_tokens(items: list[object]) -> bool:
    return all(type(item) is int and 0 <= item < 2**31 for item in items)


def _without_media(body: Json) -> Json:
    """An image becomes the hash of its content, so that it counts without being decoded."""
    if not has_media(body["messages"]):
        return body
    messages = [
        message | {"content": text_of(message.get("content"))} for message in body["messages"]
    ]
    return body | {"messages": messages}
