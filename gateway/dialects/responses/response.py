"""Words a reply as a response object, or as the events that build one."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any, Self

import orjson
from aiohttp import web

from engine.protocol.errors import Json, RequestError
from engine.protocol.web import event
from gateway.dialects.blockwise import BlockwiseDialect
from gateway.dialects.chat_reply import Block
from gateway.dialects.responses.memory import Memory, item_secret, new_response_id
from gateway.dialects.responses.request import ResponsesRequest
from gateway.request import calls
from gateway.request.budget import aside, hold_reply
from gateway.request.calls import Call

# The request's fields that a response repeats, and their defaults.
ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
}
ID_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
COPIES_AT_THE_END = 9  # of log-probabilities: one kept, four in events, and those joined
PART_TYPES = {"thinking": "reasoning_text", "text": "output_text"}


class Responses(BlockwiseDialect):
    def __init__(self, body: Json, earlier: Sequence[Json] = ()) -> None:
        super().__init__(body)
        self._request = ResponsesRequest.read(body, {"earlier": earlier})
        self._id = new_response_id()
        self._item_secret = item_secret(self._id)
        self._keep: Callable[[Json], Awaitable[bool]] | None = None
        self._created = int(time.time())
        self._sequence = count()
        self._logprobs_sent = 0
        self._timings: Json = {}

    @classmethod
    async def open(cls, body: Json, request: web.Request) -> Self:
        memory = Memory(request)
        history = await memory.recall(body)
        dialect = await aside(cls, body | {"input": history.input}, history.earlier)
        if dialect._request.store:
            dialect._keep = partial(memory.keep, history)
        return dialect

    async def close(self) -> None:
        if self._keep:
            self._finished["store"] = await self._keep(self._finished)

    def call(self) -> Call:
        return Call(calls.CHAT, self._request.chat_body(self.body))

    def reply(self, whole: Any) -> Json:
        self.transcript.add(whole)
        return self._finished

    def start(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.heartbeat()

    def events(self, chunk: Json) -> bytes:
        self._timings = {"timings": chunk["timings"]} if "timings" in chunk else {}
        if "prompt_progress" not in chunk:
            return super().events(chunk)
        progress = self._in_progress(prompt_progress=chunk["prompt_progress"])
        return progress + super().events(chunk)

    def opened(self, block: Block) -> bytes:
        item = self._item(block, is_whole=False)
        added = self._event("output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            return added
        return added + self._within(block, "content_part.added", part=self._part(block, ""))

    def grew(self, block: Block, text: str) -> bytes:
        if block.kind == "text":
            fields = {"delta": text, "logprobs": self._new_logprobs(), **self._timings}
            return self._within(block, "output_text.delta", **fields)
        if block.kind == "thinking":
            return self._within(block, "reasoning_text.delta", delta=text)
        if self._call_type(block) == "function_call":
            return self._within(block, "function_call_arguments.delta", delta=text)
        return b""  # the input of other tools is wrapped in JSON, so it waits until it is whole

    def closed(self, block: Block) -> bytes:
        item, written = self._item(block, is_whole=True), b""
        if block.kind != "call":
            part = item["content"][0]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            written = self._within(block, f"{part['type']}.done", **fields)
            written += self._within(block, "content_part.done", part=part)
        elif item["type"] == "function_call":
            written = self._within(block, "function_call_arguments.done", arguments=block.text)
        elif item["type"] == "custom_tool_call":
            written = self._within(block, "custom_tool_call_input.delta", delta=item["input"])
            written += self._within(block, "custom_tool_call_input.done", input=item["input"])
        return written + self._event("output_item.done", output_index=block.index, item=item)

    def heartbeat(self) -> bytes:
        return self._in_progress()

    def end(self) -> bytes:
        # Even when its status is `incomplete`. Codex takes any other ending for a broken stream and
        # sends the request again, and the SDK's `get_final_response` raises.
        closing = self.close_block()
        return closing + self._event("completed", response=self._finished, **self._timings)

    def error_event(self, error: RequestError) -> bytes:
        """The SDKs raise on the first event, and Codex reads the code of the second."""
        fallback = "invalid_prompt" if error.status < 500 else "server_error"
        code = "rate_limit_exceeded" if error.status == 429 else error.code or fallback
        cause = {"code": code, "message": error.message, "param": error.param}
        head = {"type": "error", "sequence_number": next(self._sequence)}
        failed = self._response("failed") | {"error": cause}
        return event(head | cause | error.body(), "error") + self._event("failed", response=failed)

    def _new_logprobs(self) -> list[Json]:
        """The stream ends by repeating them all, so they are kept, as text."""
        new = self.transcript.logprobs[self._logprobs_sent :]
        self._logprobs_sent += len(new)
        for score in new:
            if runners_up := score.get("top_logprobs"):
                text = orjson.dumps(runners_up).decode()
                hold_reply(COPIES_AT_THE_END * len(text))
                score["top_logprobs"] = orjson.Fragment(text)
        return new

    def _in_progress(self, **fields: Any) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"), **fields)

    def _event(self, name: str, **fields: Any) -> bytes:
        kind = f"response.{name}"
        return event({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)

    def _within(self, block: Block, name: str, **fields: Any) -> bytes:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(name, item_id=self._item_id(block), output_index=block.index, **fields)

    def _response(self, status: str) -> Json:
        sent = self.body
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self._request.model or self.transcript.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": self._keep is not None,
        } | {name: ECHOED[name] if sent.get(name) is None else sent[name] for name in ECHOED}

    @cached_property
    def _finished(self) -> Json:
        """One object, so that `close` can still say in it that it was not stored."""
        said, usage = self.transcript, self.transcript.usage
        return self._response("incomplete" if said.is_cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if said.is_cut_short else None,
            "output": [self._item(block, is_whole=True) for block in said.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _item(self, block: Block, *, is_whole: bool) -> Json:
        """An output item as it ends, or as it is announced: empty."""
        is_cut_short = self.transcript.is_cut_short and block is self.transcript.blocks[-1]
        status = "incomplete" if is_cut_short else "completed"
        head = {"id": self._item_id(block), "status": status if is_whole else "in_progress"}
        if block.kind == "call":
            return head | self._call(block, is_whole=is_whole)
        content = [self._part(block, block.text)] if is_whole else []
        if block.kind == "thinking":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._item_secret}{block.index}"

    def _part(self, block: Block, text: str) -> Json:
        part: Json = {"type": PART_TYPES[block.kind], "text": text}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": self.transcript.logprobs if text else []}
        return part

    def _call_type(self, block: Block) -> str:
        offer = self._request.offered.get(block.name)
        return offer.call_type if offer else "function_call"

    def _call(self, block: Block, *, is_whole: bool) -> Json:
        offer, kind = self._request.offered.get(block.name), self._call_type(block)
        call: Json = {"type": kind, "call_id": block.call_id}
        if kind == "tool_search_call":
            return call | {"execution": "client", "arguments": (is_whole and block.arguments) or {}}
        call["name"] = offer.name if offer else block.name
        if offer and offer.namespace:
            call["namespace"] = offer.namespace
        if kind == "function_call":
            return call | {"arguments": block.text if is_whole else ""}
        text = (block.arguments or {}).get("input") if is_whole else ""
        return call | {"input": text if isinstance(text, str) else block.text}
