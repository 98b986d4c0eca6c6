"""Words a reply as an Anthropic message, or as the events that build one."""

from typing import Any

from engine.protocol.errors import ContextOverflowError, Json, RequestError
from engine.protocol.web import event
from gateway.dialects.anthropic.request import MessagesRequest
from gateway.dialects.blockwise import BlockwiseDialect
from gateway.dialects.chat_reply import Block, new_id
from gateway.request import calls
from gateway.request.calls import Call

# Clients drop unsigned thinking from the history, which would change the prefix.
SIGNATURE = "warmslot"
DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Messages(BlockwiseDialect):
    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._request = MessagesRequest.read(body)
        self._has_begun = False

    def call(self) -> Call:
        return Call(calls.CHAT, self._request.chat_body(self.body))

    def reply(self, whole: Any) -> Json:
        self.transcript.add(whole)
        content = [_content(block, is_whole=True) for block in self.transcript.blocks]
        return self._message() | {"content": content} | self._ending()

    def opened(self, block: Block) -> bytes:
        content = _content(block, is_whole=False)
        return self._begin() + _event(
            "content_block_start", index=block.index, content_block=content
        )

    def grew(self, block: Block, text: str) -> bytes:
        kind, field = DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def closed(self, block: Block) -> bytes:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "thinking":
            return stop
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        return _event("content_block_delta", index=block.index, delta=signature) + stop

    def heartbeat(self) -> bytes:
        return self._begin() + _event("ping")

    def end(self) -> bytes:
        totals = _event("message_delta", delta=self._ending(), usage=self._usage())
        return self._begin() + self.close_block() + totals + _event("message_stop")

    def error_event(self, error: RequestError) -> bytes:
        return event(self.error_body(error), "error")

    @classmethod
    def error_body(cls, error: RequestError) -> Json:
        message = error.message
        if isinstance(error, ContextOverflowError):
            # Claude Code compacts its history on these words, and reads the numbers.
            message = f"prompt is too long: {error.prompt_tokens} tokens > {error.limit} maximum"
        fallback = "invalid_request_error" if error.status < 500 else "api_error"
        kind = ERROR_TYPES.get(error.status, fallback)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _begin(self) -> bytes:
        """The first event, put off as long as it can be: some clients count the prompt by it."""
        had_begun, self._has_begun = self._has_begun, True
        return b"" if had_begun else _event("message_start", message=self._message())

    def _message(self) -> Json:
        return {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": self._request.model or self.transcript.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        said = self.transcript
        if said.is_cut_short or said.has_calls:
            reason = "max_tokens" if said.is_cut_short else "tool_use"
        else:
            reason = "stop_sequence" if said.stop_word else "end_turn"
        sequence = said.stop_word if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Here, unlike in other APIs, the input tokens leave out the cached ones."""
        usage = self.transcript.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: Block, *, is_whole: bool) -> Json:
    """A block as it ends, or as it is announced: empty."""
    if block.kind == "call":
        arguments = block.arguments if is_whole else None
        return {
            "type": "tool_use",
            "id": block.call_id,
            "name": block.name,
            "input": arguments or {},
        }
    text, signature = (block.text, SIGNATURE) if is_whole else ("", "")
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": text}


def _event(name: str, **fields: Any) -> bytes:
    return event({"type": name, **fields}, name)
