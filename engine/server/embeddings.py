"""The routes of a worker whose model makes embeddings."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from aiohttp import web

from engine.chat.prompts import Prompts
from engine.llama.pooling import PoolingContext
from engine.protocol.embeddings import EmbeddingRequest
from engine.protocol.errors import ContextOverflowError, RequestError
from engine.protocol.tokens import Tokens
from engine.protocol.web import json_response, read_json
from engine.server import inspection
from engine.worker import sizing
from engine.worker.loading import Loaded
from engine.worker.submission import split_prompts

MAX_INPUTS = 2048
DEFAULT_CONTEXT = 8192  # a text is one batch, whose attention mask grows with its square
SEQUENCES = 64
TEXTS_PER_BATCH = SEQUENCES - 1  # a context keeps one sequence for itself


class Embeddings:
    def __init__(self, loaded: Loaded) -> None:
        model = loaded.model
        self._loaded = loaded
        self._limit = min(model.trained_context, loaded.settings.ctx or DEFAULT_CONTEXT)
        self._batch = sizing.batch_tokens(on_gpu=loaded.gpu_memory is not None)
        # With mean pooling, llama.cpp aborts unless a batch divides evenly among the sequences.
        cells = math.ceil(max(self._limit, self._batch) / SEQUENCES) * SEQUENCES
        self._context = PoolingContext(
            model, loaded.settings, cells=cells, sequences=TEXTS_PER_BATCH, batch=cells
        )
        self._prompts = Prompts(model.vocabulary, "", self._limit)
        self._thread = ThreadPoolExecutor(1, "embed")

    def routes(self) -> list[web.RouteDef]:
        return [
            *inspection.tokenizer_routes(self._loaded, self._prompts),
            web.post("/v1/embeddings", self.embed),
            web.get("/props", self.props),
        ]

    async def props(self, _: web.Request) -> web.Response:
        return json_response(
            inspection.props(self._loaded, context=self._limit, slots=4, capabilities=["embedding"])
        )

    async def embed(self, request: web.Request) -> web.Response:
        asked = EmbeddingRequest.read(await read_json(request))
        asked.check_width(self._loaded.model.width)
        texts = await asyncio.to_thread(self._tokenize, asked)
        vectors = []
        # One batch at a time, so that requests take turns and a disconnect stops the rest.
        for batch in self._batches(texts):
            vectors += await asyncio.wrap_future(self._thread.submit(self._context.embed, batch))
        tokens = sum(map(len, texts))
        return json_response(
            {
                "object": "list",
                "model": self._loaded.settings.name,
                "data": [
                    {"object": "embedding", "index": index, "embedding": asked.encode(vector)}
                    for index, vector in enumerate(vectors)
                ],
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }
        )

    def _tokenize(self, asked: EmbeddingRequest) -> list[Tokens]:
        inputs = split_prompts(asked.input, "input")
        if len(inputs) > MAX_INPUTS:
            raise RequestError(f"input: at most {MAX_INPUTS} texts at once", param="input")
        texts, may_cut = [], asked.truncation == "auto"
        for item in inputs:
            if may_cut and isinstance(item, str):
                item = item[: self._prompts.ample_characters]
            self._prompts.refuse_if_hopeless(item, "input")
            text = self._prompts.raw(item, "input", add_special=True)
            if not len(text):
                raise RequestError("input: a text is empty", param="input")
            if len(text) > self._limit and not may_cut:
                raise ContextOverflowError(len(text), self._limit, "input")
            # The last token is the separator that some models pool from.
            texts.append(np.delete(text, slice(self._limit - 1, -1)))
        return texts

    def _batches(self, texts: list[Tokens]) -> list[list[Tokens]]:
        batches: list[list[Tokens]] = []
        room = 0
        for text in texts:
            if len(text) > room or len(batches[-1]) == TEXTS_PER_BATCH:
                batches.append([])
                room = self._batch
            batches[-1].append(text)
            room -= len(text)
        return batches
