"""Words a reply as the answer of /api/chat or /api/generate, whole or line by line."""

from abc import abstractmethod
from datetime import UTC, datetime
from typing import Any, ClassVar

from engine.protocol.errors import Json
from gateway.dialects.chat_reply import Timings, Transcript
from gateway.dialects.ollama.base import OllamaDialect, line
from gateway.dialects.ollama.request import ChatRequest, GenerateRequest
from gateway.request import calls
from gateway.request.calls import Call


class Generation(OllamaDialect):
    request_type: ClassVar[type[ChatRequest] | type[GenerateRequest]]

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self._call = self.request_type.read(body).call(body)
        self._transcript = Transcript()

    @abstractmethod
    def placed(self, text: str, extras: Json) -> Json:
        """The text where this route has it, and beside it `thinking` and `tool_calls`."""

    def call(self) -> Call:
        return self._call

    def loaded(self) -> Json:
        is_unload = self.body.get("keep_alive") in (0, "0", "0s", "0m")
        return self._answer() | {"done": True, "done_reason": "unload" if is_unload else "load"}

    def reply(self, whole: Any) -> Json:
        news = self._hear(whole)
        return self._answer(**news, tool_calls=self._tool_calls()) | self._totals()

    def events(self, chunk: Json) -> bytes:
        news = self._hear(chunk)
        return line(self._answer(**news)) if news else b""

    def heartbeat(self) -> bytes:
        return line(self._answer())

    def end(self) -> bytes:
        """Calls come whole here, since their arguments are objects and not text."""
        made = self._tool_calls()
        last = line(self._answer() | self._totals())
        return line(self._answer(tool_calls=made)) + last if made else last

    def _hear(self, reply: Any) -> Json:
        """The text, thinking and log-probabilities that a chunk or a whole reply adds."""
        said = self._transcript
        grown = said.add(reply if self._call.path == calls.CHAT else _as_chat(reply))
        news: Json = {block.kind: block.pieces[-1] for block in grown if block.kind != "call"}
        if said.logprobs:
            news["logprobs"], said.logprobs = said.logprobs, []
        return news

    def _answer(self, text: str = "", logprobs: list[Json] | None = None, **extras: Any) -> Json:
        answer = {
            "model": self.model or self._transcript.model,
            "created_at": datetime.now(UTC),
            **self.placed(text, {name: value for name, value in extras.items() if value}),
            "done": False,
        }
        return answer | {"logprobs": logprobs} if logprobs else answer

    def _tool_calls(self) -> list[Json]:
        """One that was cut short is left out, or the client would run it with no arguments."""
        blocks = (block for block in self._transcript.blocks if block.kind == "call")
        return [
            {
                "id": call.call_id,
                "function": {"index": i, "name": call.name, "arguments": arguments},
            }
            for i, call in enumerate(blocks)
            if (arguments := call.arguments) is not None
        ]

    def _totals(self) -> Json:
        said = self._transcript
        usage, timings = said.usage, said.timings or Timings()
        return {
            "done": True,
            "done_reason": "length" if said.is_cut_short else "stop",
            **self.durations(),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": _nanoseconds(timings.prompt_ms),
            "eval_count": usage.completion_tokens,
            "eval_duration": _nanoseconds(timings.predicted_ms),
        }


class Chat(Generation):
    inputs = ("messages",)
    request_type = ChatRequest

    def placed(self, text: str, extras: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **extras}}


class Generate(Generation):
    inputs = ("prompt", "suffix", "images")
    request_type = GenerateRequest

    def placed(self, text: str, extras: Json) -> Json:
        return {"response": text, **extras}


def _as_chat(native: Any) -> Any:
    """A reply from one of llama.cpp's own routes, in the shape of a chat's."""
    if not isinstance(native, dict):
        return native
    choice = {
        "delta": {"content": native.get("content")},
        "logprobs": {"content": native.get("completion_probabilities")},
        "finish_reason": "length" if native.get("stop_type") == "limit" else None,
    }
    return {"model": native.get("model"), "choices": [choice], "timings": native.get("timings")}


def _nanoseconds(milliseconds: float | None) -> int:
    """Never zero: clients divide by it."""
    return max(1, round((milliseconds or 0) * 1e6))
