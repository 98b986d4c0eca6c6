"""The routes that only look: at text, at the model and at the slots."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from engine.chat.prompts import Prompts
from engine.llama import library
from engine.protocol.errors import Json
from engine.protocol.options import Fields, GenerationOptions
from engine.protocol.settings import SCOPE_HEADER
from engine.protocol.web import json_response, read_json
from engine.server.helpers import Helpers
from engine.server.writing import Pace, respond
from engine.worker.loading import Loaded
from engine.worker.submission import Submitter, split_prompts
from engine.worker.worker import Worker

BOOT = secrets.token_hex(4)  # tells the gateway that this is a new process
LONGEST_REPLY_SECONDS = 1800  # the gateway asks for a turn's tokens after it has been answered


class TokenizeRequest(Fields):
    content: Any = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeRequest(Fields):
    tokens: list[int] = []


def props(loaded: Loaded, *, context: int, slots: int, capabilities: list[str]) -> Json:
    vocabulary = loaded.model.vocabulary
    return {
        "default_generation_settings": {"n_ctx": context, "params": {}},
        "total_slots": slots,
        "model_alias": loaded.settings.name,
        "model_path": loaded.settings.model.name,
        "modalities": {"vision": False, "audio": False},
        "bos_token": vocabulary.text(vocabulary.bos),
        "eos_token": vocabulary.text(vocabulary.eos),
        "build_info": f"warmslot, llama-cpp-python {library.build().split()[0]}",
        "warmslot": {
            "boot": BOOT,
            "capabilities": capabilities,
            "parameters": loaded.model.parameters,
            "device": loaded.device,
            "alignment_problem": library.start(),
            "trained_context": loaded.trained_context,
        },
    }


def tokenizer_routes(loaded: Loaded, prompts: Prompts, helpers: Helpers) -> list[web.RouteDef]:
    vocabulary = loaded.model.vocabulary

    def describe(token: int) -> Json:
        piece = vocabulary.piece(token)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    def tokenize(body: Json, _: str) -> Json:
        asked = TokenizeRequest.read(body)
        tokens = prompts.raw(
            asked.content,
            "content",
            add_special=asked.add_special,
            parse_special=asked.parse_special,
        )
        return {"tokens": map(describe, map(int, tokens)) if asked.with_pieces else tokens}

    def detokenize(body: Json, _: str) -> Json:
        tokens = prompts.raw(DetokenizeRequest.read(body).tokens, "tokens", add_special=False)
        return {"content": vocabulary.detokenize(tokens)}

    return [
        web.post("/tokenize", in_thread(helpers, tokenize)),
        web.post("/detokenize", in_thread(helpers, detokenize)),
    ]


def in_thread(helpers: Helpers, answer: Callable[[Json, str], Json | bytes]) -> Handler:
    """`answer` is given the body and the scope."""

    async def handle(request: web.Request) -> web.StreamResponse:
        body, scope = await read_json(request), request.headers.get(SCOPE_HEADER, "")
        result = await helpers.run(request, partial(answer, body, scope))
        if isinstance(result, bytes):
            return web.Response(body=result)
        return await respond(request, result, Pace(lambda: bool(helpers.replying)))

    return handle


class Inspection:
    def __init__(self, worker: Worker, submitter: Submitter, helpers: Helpers) -> None:
        self._helpers = helpers
        self._worker = worker
        self._submitter = submitter
        self._completed = worker.loaded.settings.completed

    def routes(self) -> list[web.RouteDef]:
        return [
            *tokenizer_routes(self._worker.loaded, self._submitter.prompts, self._helpers),
            web.post("/apply-template", in_thread(self._helpers, self._apply_template)),
            web.post("/prompt-tokens", in_thread(self._helpers, self._prompt_tokens)),
            web.get("/props", self.props),
            web.get("/slots", self.slots),
            web.get("/statistics", self.statistics),
        ]

    def _apply_template(self, body: Json, scope: str) -> Json:
        turn = self._submitter.renderer.turn(self._completed(body), scope, max_age=0)
        return {"prompt": self._submitter.prompts.unquote(turn.prompt)}

    def _prompt_tokens(self, body: Json, scope: str) -> bytes:
        """The tokens of a chat or a completion in one call, as little-endian 32-bit integers."""
        if "messages" in body:
            chat = self._completed(body)
            tokens = self._submitter.renderer.tokens(chat, scope, LONGEST_REPLY_SECONDS)
        elif "input_prefix" in body:
            tokens = self._submitter.infill_tokens(body)
        else:
            text = split_prompts(body.get("prompt"))[0]
            tokens = self._submitter.prompts.completion(text, scope, may_truncate=False)
        return tokens.astype("<i4").tobytes()

    async def props(self, _: web.Request) -> web.Response:
        worker, chat = self._worker, self._submitter.renderer.chat
        able = {
            "completion": True,
            "tools": chat.supports_tools,
            "thinking": chat.supports_thinking,
        }
        result = props(
            worker.loaded,
            context=worker.sizes.context,
            slots=worker.sizes.slots,
            capabilities=[name for name, has in able.items() if has],
        )
        given = self._completed({})
        defaults = GenerationOptions.read(self._submitter.defaults, given)
        result["default_generation_settings"]["params"] = defaults.model_dump() | {
            "n_predict": defaults.max_tokens,
            "reasoning_format": given.get("reasoning_format", "auto"),
            "chat_template_kwargs": given.get("chat_template_kwargs", {}),
        }
        result["chat_template"] = self._submitter.renderer.template
        result["warmslot"] |= worker.describe() | {"template": chat.template.findings()}
        return json_response(result)

    async def slots(self, _: web.Request) -> web.Response:
        shared = {"n_ctx": self._worker.sizes.context}
        return json_response(
            [
                {"id": slot.id, "is_processing": slot.is_busy, "n_prompt_tokens": len(slot.tokens)}
                | shared
                for slot in self._worker.pool.slots
            ]
        )

    async def statistics(self, _: web.Request) -> web.Response:
        return json_response(self._worker.statistics())
