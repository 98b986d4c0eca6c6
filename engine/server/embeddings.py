"""The routes of a worker whose model makes embeddings, or reranks."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from engine.chat.prompts import Prompts
from engine.llama.model import Pooling
from engine.llama.pooling import PoolingContext, Vector
from engine.protocol.embeddings import MAX_TEXTS, RERANK_PATHS, EmbeddingRequest, RerankRequest
from engine.protocol.errors import ContextOverflowError, Json, RequestError, invalid
from engine.protocol.settings import SCOPE_HEADER
from engine.protocol.tokens import Tokens
from engine.protocol.web import json_response, read_json
from engine.server import inspection
from engine.server.helpers import Helpers
from engine.server.pairs import Pairs
from engine.worker import sizing
from engine.worker.loading import Loaded
from engine.worker.submission import split_prompts
from engine.worker.watchdog import Pulse, Watchdog, processor_clock

DEFAULT_CONTEXT = 8192  # an encoder's text is one batch, whose attention mask grows with its square
SEQUENCES = 64
TEXTS_PER_BATCH = SEQUENCES - 1  # a context keeps one sequence for itself
SPINNING_SECONDS = 3600  # a text of any length is one batch
MAX_UNPOOLED_NUMBERS = 2**23
EMBEDDINGS = "/v1/embeddings"
GENERATION = ("/v1/chat/completions", "/v1/completions", "/completion", "/infill")
TEMPLATES = ("/apply-template", "/prompt-tokens")


class Embeddings:
    def __init__(self, loaded: Loaded) -> None:
        model = loaded.model
        self._loaded = loaded
        self._reranks = model.pooling == Pooling.RANK
        self._limit = min(model.trained_context, loaded.settings.ctx or DEFAULT_CONTEXT)
        self._batch = sizing.batch_tokens(on_gpu=loaded.gpu_memory is not None)
        # With mean pooling, llama.cpp aborts unless a batch divides evenly among the sequences.
        cells = math.ceil(max(self._limit, self._batch) / SEQUENCES) * SEQUENCES
        # llama.cpp pools only within one batch. A decoder's last token may be in the last of many.
        is_whole = model.is_encoder or model.pooling in (Pooling.MEAN, Pooling.CLS)
        self._context = PoolingContext(
            model,
            loaded.settings,
            cells=cells,
            sequences=TEXTS_PER_BATCH,
            batch=cells if is_whole else math.ceil(self._batch / SEQUENCES) * SEQUENCES,
        )
        self._context.cores = loaded.cores
        self._prompts = Prompts(model.vocabulary, "", self._limit)
        self._pairs = Pairs(model, self._limit)
        self._thread = ThreadPoolExecutor(1, "embed")
        self._helpers = Helpers()
        self._pulse = Pulse()
        self.watchdog = Watchdog(
            self._pulse,
            self._thread.submit(processor_clock).result(),
            on_gpu=loaded.gpu_memory is not None,
            spinning_seconds=SPINNING_SECONDS,
        )

    def routes(self) -> list[web.RouteDef]:
        paths = (*GENERATION, *TEMPLATES, *RERANK_PATHS, EMBEDDINGS)
        handlers: dict[str, Handler] = dict.fromkeys(paths, self.refuse)
        for path in RERANK_PATHS if self._reranks else [EMBEDDINGS]:
            handlers[path] = self.rerank if self._reranks else self.embed
        return [
            *inspection.tokenizer_routes(self._loaded, self._prompts, self._helpers),
            *(web.post(path, handler) for path, handler in handlers.items()),
            web.get("/props", self.props),
        ]

    async def props(self, _: web.Request) -> web.Response:
        able = ["rerank" if self._reranks else "embedding"]
        return json_response(
            inspection.props(self._loaded, context=self._limit, slots=4, capabilities=able)
        )

    async def refuse(self, _: web.Request) -> web.Response:
        kind = "a reranker" if self._reranks else "an embedding model"
        path = RERANK_PATHS[0] if self._reranks else EMBEDDINGS
        message = f"The model {self._loaded.settings.name} is {kind}, so it serves only {path}."
        raise RequestError(message, param="model")

    async def embed(self, request: web.Request) -> web.Response:
        asked, model = EmbeddingRequest.read(await read_json(request)), self._loaded.model
        asked.check_width(model.width)
        is_pooled = model.pooling != Pooling.NONE
        if not (is_pooled or asked.per_token):
            raise invalid(
                "model", "its pooling is none, so only /embedding has room for its vectors"
            )
        texts = await self._helpers.run(request, partial(self._tokenize, asked))
        most_tokens = MAX_UNPOOLED_NUMBERS // model.width
        if not is_pooled and sum(map(len, texts)) > most_tokens:
            raise invalid("input", f"without pooling, at most {most_tokens} tokens at once")
        vectors = [asked.encode(v) if is_pooled else v.tolist() for v in await self._compute(texts)]
        data = [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(vectors)
        ]
        return self._answer({"data": data}, texts)

    async def rerank(self, request: web.Request) -> web.Response:
        asked = RerankRequest.read(await read_json(request))
        scope = request.headers.get(SCOPE_HEADER, "")
        pairs = await self._helpers.run(request, partial(self._pairs.tokenize, asked, scope))
        scores = [float(score) for [score] in await self._compute(pairs)]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: asked.top_n]
        results = [{"index": index, "relevance_score": scores[index]} for index in best]
        return self._answer({"results": results}, pairs)

    async def _compute(self, texts: list[Tokens]) -> list[Vector]:
        vectors = []
        # One batch at a time, so that requests take turns and a disconnect stops the rest.
        for batch in self._batches(texts):
            vectors += await asyncio.wrap_future(self._thread.submit(self._embed, batch))
        return vectors

    def _embed(self, batch: list[Tokens]) -> list[Vector]:
        self._pulse.beat()
        try:
            return self._context.embed(batch)
        finally:
            self._pulse.is_idle = True

    def _answer(self, fields: Json, texts: list[Tokens]) -> web.Response:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, texts)))
        head = {"object": "list", "model": self._loaded.settings.name}
        return json_response(head | fields | {"usage": usage})

    def _tokenize(self, asked: EmbeddingRequest) -> list[Tokens]:
        inputs = split_prompts(asked.input, "input")
        if len(inputs) > MAX_TEXTS:
            raise RequestError(f"input: at most {MAX_TEXTS} texts at once", param="input")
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
