"""One model's side of a conversation: the prompt for a request, and how to read the reply."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from engine.chat.grammar import reply_grammar
from engine.chat.variables import template_variables
from engine.models.templates.parser import ReplyParser
from engine.models.templates.reply import ReplyShape, Start
from engine.models.templates.request import ChatRequest, Message
from engine.models.templates.template import ChatTemplate
from engine.protocol.errors import Json, invalid

# Marks control-token text in the strings of a JSON value, so that it is tokenized as plain text.
Quote = Callable[[Any], Any]


@dataclass(frozen=True)
class Turn:
    prompt: str  # begins with the BOS token's text, if the template writes it
    shape: ReplyShape
    tokens: Mapping[str, int]  # the special tokens in the reply's markers, by their text

    @property
    def visible(self) -> frozenset[int]:
        """The special tokens whose text the parser must be fed."""
        return frozenset(self.tokens.values())

    @cached_property
    def grammar(self) -> str | None:
        """For `Constraints.compile`, if the request says what the whole reply must be."""
        return reply_grammar(self.shape, self.tokens) if self.shape.is_constrained else None

    def parser(self) -> ReplyParser:
        return ReplyParser(self.shape)


class Chat:
    """Holds no state of any request, so threads may share it."""

    def __init__(self, source: str, *, bos: str, eos: str, special: Mapping[str, int]) -> None:
        """`special` has the ids of the vocabulary's control and user-defined tokens, by text."""
        self.template = ChatTemplate(source, bos=bos, eos=eos)
        self.supports_tools = self.template.tool_format is not None
        self.supports_thinking = self.template.thinking is not None
        self._tokens_in = cache(
            lambda markers: {t: id_ for t, id_ in special.items() if t.strip() and t in markers}
        )

    def prepare(self, body: Json, quote: Quote) -> Turn:
        request = ChatRequest.read(body)
        if request.callable_tools() and not self.supports_tools:
            raise invalid(
                "tools",
                "this model's chat template has no known format for tool calls. Leave the tools "
                "out, or serve the model with a template that has one (--chat-template-file)",
            )
        prompt, start = self._prompt(request, quote)
        shape = self.template.shape(request, start, prompt)
        return Turn(prompt, shape, self._tokens_in(shape.markers()))

    def next_opening(self, body: Json, turn: Turn, reply: Json, quote: Quote) -> str:
        """The likely next prompt, up to the first character that is still unknown."""
        content = reply.get("content") or ""
        if body["messages"][-1]["role"] != "assistant" and not reply.get("tool_calls"):
            after = self.template.after_reply(content != content.strip(), bool(body.get("tools")))
            if after is not None:
                return f"{turn.prompt}{quote(reply)['content']}{after}"
        request = ChatRequest.read(body)
        history = request.messages
        answer = Message.model_validate({"role": "assistant", "content": ""} | reply)
        if not any(message.reasoning_content for message in history):
            answer.reasoning_content = ""  # most clients do not send it back
        if prefill := request.prefill():
            history = history[:-1]
            answer.content = prefill.content + answer.content
            answer.reasoning_content = prefill.reasoning_content + answer.reasoning_content
        unknown, calls = secrets.token_hex(8), answer.tool_calls or []
        results = [Message(role="tool", content=unknown, tool_call_id=call.id) for call in calls]
        messages = [*history, answer, *(results or [Message(role="user", content=unknown)])]
        return self._render(request, messages, quote, for_reply=True).partition(unknown)[0]

    def _prompt(self, request: ChatRequest, quote: Quote) -> tuple[str, Start]:
        prefill = request.prefill()
        if prefill is None:
            for_reply = request.add_generation_prompt is not False
            prompt = self._render(request, request.messages, quote, for_reply=for_reply)
            return prompt, self.template.start_after(prompt)
        if prefill.content and request.answer_schema() is not None:
            raise invalid("response_format", "it cannot apply to a message that is already begun")
        prompt = self._render(request, request.messages[:-1], quote, for_reply=True)
        return self._continued(prompt, prefill, request, quote)

    def _continued(
        self, prompt: str, prefill: Message, request: ChatRequest, quote: Quote
    ) -> tuple[str, Start]:
        """`prompt`, and then the prefill as the model itself would have written it."""
        thinking, start = self.template.thinking, self.template.start_after(prompt)
        quoted = quote(prefill.model_dump())
        reasoning, content = quoted["reasoning_content"], quoted["content"]
        answer, field = self.template.answer, request.continue_final_message
        if thinking and not reasoning and content.lstrip().startswith(thinking.opening.strip()):
            thought = content.lstrip().removeprefix(thinking.opening.strip()).lstrip("\n")
            reasoning, closed, content = thought.partition(thinking.closing.strip())
            if closed:
                reasoning, content, field = reasoning.rstrip("\n"), content.lstrip("\n"), "content"
            elif start is not Start.THINKING:
                return prompt + answer.lead + thinking.opening + reasoning, Start.THINKING
        if not isinstance(field, str):
            field = "content" if content else "reasoning_content"
        if start is not Start.THINKING and (reasoning or content):
            prompt += answer.lead
        if thinking is None or start is Start.ANSWERING:
            return prompt + answer.opening * bool(content) + content, Start.ANSWERING
        if start is Start.MAY_THINK and content and not reasoning and thinking.empty:
            return prompt + thinking.empty + answer.opening + content, Start.ANSWERING
        if start is Start.MAY_THINK and (reasoning or (content and thinking.is_certain)):
            prompt, start = prompt + thinking.opening, Start.THINKING
        if field == "reasoning_content":
            return prompt + reasoning, start
        if start is Start.THINKING:
            prompt += reasoning + thinking.closing
        return prompt + answer.opening + content, Start.ANSWERING

    def _render(
        self, request: ChatRequest, messages: Sequence[Message], quote: Quote, *, for_reply: bool
    ) -> str:
        variables = quote(template_variables(self.template, request, messages))
        return self.template.render(variables | {"add_generation_prompt": for_reply})
