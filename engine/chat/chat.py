from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from engine.chat import sandbox
from engine.chat.parser import ReplyParser
from engine.chat.request import ChatRequest
from engine.errors import Json


@dataclass(frozen=True)
class Turn:
    prompt: str
    grammar: str | None
    visible: frozenset[int]

    def parser(self) -> ReplyParser:
        return ReplyParser()


class Chat:
    supports_tools = False
    supports_thinking = False

    def __init__(self, source: str, *, bos: str, eos: str, special: Mapping[str, int]) -> None:
        self._template = sandbox.compile_template(source)
        self._fixed = {"bos_token": bos, "eos_token": eos, "add_generation_prompt": True}

    def prepare(self, body: Json, quote: Callable[[Any], Any]) -> Turn:
        messages = [m.model_dump(exclude_none=True) for m in ChatRequest.parse(body).messages]
        prompt = sandbox.render(self._template, self._fixed | {"messages": quote(messages)})
        return Turn(prompt, None, frozenset())

    def next_prompts(self, body: Json, reply: Json, quote: Callable[[Any], Any]) -> tuple[str, str]:
        first, second = (
            self.prepare(
                {"messages": [*body["messages"], reply, {"role": "user", "content": text}]}, quote
            ).prompt
            for text in "ab"
        )
        return first, second
