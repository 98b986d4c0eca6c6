"""llama-server knows neither `dimensions` nor `truncation`."""

import base64
from typing import Any

import numpy as np

from engine.protocol.embeddings import EmbeddingRequest
from engine.protocol.errors import ContextOverflowError, Json, RequestError
from gateway.backends import client
from gateway.backends.attempt import Attempt
from gateway.backends.backend import Backend
from gateway.backends.llama_server.answers.mistakes import batch_overflow

MOST_CUTS = 3  # to its batch, to its context, and to the token less that a decoder takes
AMPLE_CHARACTERS = 2**20
UNPOOLED = "Pooling type 'none'"


async def embed(attempt: Attempt) -> Any:
    asked = EmbeddingRequest.read(attempt.ticket.call.body)
    encoding = "base64" if asked.dimensions else asked.encoding_format
    try:
        answer = await _embed_what_fits(attempt, asked, encoding)
    except RequestError as error:
        if not (asked.per_token and error.message.startswith(UNPOOLED)):
            raise
        return await _embed_each_token(attempt.backend, asked)
    if asked.dimensions:
        with client.as_expected():
            answer["data"] = [_shortened(row, asked) for row in answer["data"]]
    return answer


async def _embed_what_fits(attempt: Attempt, asked: EmbeddingRequest, encoding: str) -> Any:
    """Only its refusal tells how long a text the server takes."""

    async def send(texts: Any) -> Any:
        fields = {"input": texts, "encoding_format": encoding}
        try:
            async with attempt.backend.driver.send(attempt, fields=fields) as response:
                return await client.read_json(response)
        except ContextOverflowError as error:
            raise ContextOverflowError(error.prompt_tokens, error.limit, "input") from None
        except RequestError as error:
            raise batch_overflow(error) or error from None

    if (texts := asked.input) in (None, []):
        raise RequestError("input: there is no text", param="input")
    for _ in range(MOST_CUTS if asked.truncation == "auto" else 0):
        try:
            return await send(texts)
        except ContextOverflowError as error:
            limit = min(error.limit, error.prompt_tokens - 1)
        is_batch = isinstance(texts, list) and int not in map(type, texts)
        texts = [await _cut(attempt.backend, t, limit) for t in (texts if is_batch else [texts])]
    return await send(texts)


async def _embed_each_token(backend: Backend, asked: EmbeddingRequest) -> Json:
    rows = await backend.post("/embedding", {"input": asked.input})
    with client.as_expected():
        tokens = sum(len(row["embedding"]) for row in rows)
    return {"data": rows, "usage": {"prompt_tokens": tokens}}


async def _cut(backend: Backend, text: Any, limit: int) -> Any:
    if isinstance(text, dict):  # it has media, which tokens cannot stand for
        return text
    content = text[: max(AMPLE_CHARACTERS, limit * 16)] if isinstance(text, str) else text
    tokens = (await backend.post("/tokenize", {"content": content, "add_special": True}))["tokens"]
    # The last token is the separator that some models pool from.
    return tokens if len(tokens) <= limit else [*tokens[: limit - 1], tokens[-1]]


def _shortened(row: Json, asked: EmbeddingRequest) -> Json:
    vector = np.frombuffer(base64.b64decode(row["embedding"]), "<f4")
    asked.check_width(len(vector))
    return {"object": "embedding", "index": row["index"], "embedding": asked.encode(vector)}
