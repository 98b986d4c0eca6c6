"""On some templates, llama-server makes a call that the model only drafts in its thinking, or cuts
a value at a closing tag that is part of it.

There it is told to call no tool. It shows the model the tools all the same, and passes on the
model's text, which our grammar constrains and our parser reads.
"""

import asyncio
import re
from contextlib import AbstractAsyncContextManager, suppress
from functools import lru_cache
from typing import NamedTuple

import orjson
from aiohttp import ClientResponse
from cachetools import LRUCache
from xxhash import xxh3_128_digest

from engine.models.templates import schemas
from engine.models.templates.arguments.plain_json import JsonArguments
from engine.models.templates.arguments.pythonic import PythonArguments
from engine.models.templates.gbnf.replies import reply_grammar
from engine.models.templates.reply import ReplyShape, Start
from engine.models.templates.request import ReplyRequest
from engine.models.templates.template import ChatTemplate
from engine.protocol.errors import Json, RequestError, StartupError, invalid
from gateway.backends.attempt import Attempt
from gateway.backends.backend import Backend
from gateway.backends.llama_server.answers import completion_route
from gateway.backends.llama_server.answers.parsing import Parsing
from gateway.request import trial_chats
from gateway.request.conversation import text_of
from gateway.request.fitting.content import split_prefill

AS_TEXT = {
    "tool_choice": "none",
    "reasoning_format": "none",
    "response_format": None,
    "json_schema": None,
}
# Of the formats that escape their values, these have calls that end the thinking: Mistral's,
# Kimi's and Cohere's.
ENDS_THINKING = {"[TOOL_CALLS]", "<|tool_calls_section_begin|>", "<|START_ACTION|>"}
# The chat route loses text even then on Gemma 4, Ling 3 and DeepSeek V3.2, and where an answer
# has markers of its own.
GARBLED = re.compile(r"<\|tool_call>|<role>ASSISTANT|function_results>")
# A template that looks for such a word as `/no_think` in the messages.
READS_SWITCH = re.compile(r"""['"](?!</|<think>)[^'"\n]*think[^'"\n]*['"] (not )?in \w""")
SWITCHES = (
    "chat_template_kwargs",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
)
REMEMBERED_BYTES, ENTRY_BYTES, BYTES_PER_JSON_BYTE = 8 * 2**20, 4096, 8
ENDING_CHARACTERS = 256
CHARACTERS_PER_TOKEN = 4
MOST_QUICK_UNIONS = 8


class _Plan(NamedTuple):
    shape: ReplyShape
    grammar: str
    is_slow: bool
    """To parse, since each key is looked up in every kind of object that the arguments may be."""
    size: int


class RawCalls:
    def __init__(
        self, backend: Backend, template: ChatTemplate, preserved: list[str], *, reads_switch: bool
    ) -> None:
        self._backend = backend
        self._template = template
        self._preserved = preserved
        """The tokens of the markers, if chats must go by the completion route."""
        self._reads_switch = reads_switch
        self._endings = LRUCache[bytes, str](1024)
        self._plans = LRUCache[bytes, _Plan](REMEMBERED_BYTES, lambda plan: plan.size)

    @classmethod
    async def where_needed(cls, backend: Backend) -> "RawCalls | None":
        props = backend.profile.props
        source = props.get("chat_template_tool_use") or props.get("chat_template") or ""
        bos, eos = props.get("bos_token") or "", props.get("eos_token") or ""
        if not (template := await asyncio.to_thread(_if_misread, source, bos, eos)):
            return None
        preserved = []
        if GARBLED.search(source) or template.answer.closing:
            request = ReplyRequest.read({"tools": trial_chats.TOOLS["tools"]})
            markers = template.shape(request, Start.MAY_THINK, "").markers()
            answer = await backend.post("/tokenize", {"content": markers, "with_pieces": True})
            preserved = [t["piece"] for t in answer["tokens"] if isinstance(t["piece"], str)]
        reads_switch = bool(READS_SWITCH.search(source))
        return cls(backend, template, [*dict.fromkeys(preserved)], reads_switch=reads_switch)

    def applies_to(self, body: Json) -> bool:
        choice = body.get("tool_choice") or "auto"
        match body:
            case {"response_format": {"type": "json_object" | "json_schema"}} | {
                "json_schema": dict()
            } if choice == "auto":
                return False  # the server then allows no call
            case {"tools": [_, *_], "messages": [dict(), *_] as messages} if choice != "none":
                return not self._preserved or completion_route.inline_media(messages) is not None
        return False

    async def prepare(
        self, attempt: Attempt, fields: Json
    ) -> tuple[AbstractAsyncContextManager[ClientResponse], Parsing]:
        """The request to enter, and the reader of its chunks."""
        body, scope = attempt.ticket.call.body, attempt.ticket.user.scope
        thinking, budget = self._template.thinking, completion_route.thinking_budget(body)
        if self._preserved or self._reads_switch:
            messages, prompt = body["messages"], await self._render(body)
        else:
            messages, prompt = await self._ending(body, scope)
        start, is_prefilled = self._start(prompt, messages)
        # The server counts a thought's tokens only if it has seen the model open it.
        is_uncounted = bool(self._preserved) and start is Start.THINKING and budget >= 0
        longest_thought = budget * CHARACTERS_PER_TOKEN if is_uncounted else None
        plan = await self._plan(body, scope, start, prompt[-ENDING_CHARACTERS:], longest_thought)
        if body.get("grammar") and plan.shape.must_call:
            raise invalid("grammar", "cannot be combined with a schema or tools")
        fields = fields | {"grammar": body.get("grammar") or plan.grammar, "grammar_lazy": False}

        if not self._preserved:
            repeated = "" if is_prefilled else self._from_thinking_marker(prompt)
            sending = attempt.backend.driver.send(attempt, fields=fields)
            return sending, Parsing(plan.shape, is_slow=plan.is_slow, repeated=repeated)
        fields |= {"preserved_tokens": self._preserved}
        fields |= completion_route.budget_fields(thinking, budget) if thinking else {}
        await completion_route.leave_checkpoint(attempt)
        sending = completion_route.send(attempt, prompt, fields)
        as_chat = completion_route.AsChat(self._backend.profile.remote_model)
        return sending, Parsing(plan.shape, is_slow=plan.is_slow, as_chat=as_chat)

    async def _render(self, body: Json) -> str:
        answer = await self._backend.post("/apply-template", body | AS_TEXT | {"stream": False})
        return str(answer["prompt"])

    async def _ending(self, body: Json, scope: str) -> tuple[list[Json], str]:
        """A short chat that ends as this one does, and its prompt.

        Only the server can say whether it opens a thought, since its own flags have a part in that.
        """
        history, prefill = split_prefill(body["messages"])
        is_in_loop = bool(history) and history[-1]["role"] == "tool"
        messages = trial_chats.chat("user", *[trial_chats.CALL, trial_chats.RESULT] * is_in_loop)
        for begun in prefill:
            texts = {k: "a" * bool(text_of(begun.get(k))) for k in ("content", "reasoning_content")}
            messages.append({"role": "assistant"} | texts)
        switches = {name: body[name] for name in SWITCHES if name in body}
        short = trial_chats.TOOLS | switches | {"messages": messages}
        key = xxh3_128_digest(orjson.dumps([scope, short]))
        if (ending := self._endings.get(key)) is None:
            try:
                ending = self._endings[key] = (await self._render(short))[-ENDING_CHARACTERS:]
            except RequestError:  # the template wants more of a chat, or the request is at fault
                return body["messages"], await self._render(body)
        return messages, ending

    def _start(self, prompt: str, messages: list[Json]) -> tuple[Start, bool]:
        """Also whether the reply continues a message."""
        for begun in split_prefill(messages)[1]:
            for field in ("content", "reasoning_content"):
                if (text := text_of(begun.get(field)).strip()) and prompt.rstrip().endswith(text):
                    start = self._template.start_after(prompt.rstrip().removesuffix(text))
                    return Start.ANSWERING if start is Start.MAY_THINK else start, True
        return self._template.start_after(prompt), False

    def _from_thinking_marker(self, prompt: str) -> str:
        """Newer builds begin a reply's text with an open or empty thought that ends the prompt."""
        if not (thinking := self._template.thinking):
            return ""
        opening, closing = (re.escape(m.strip()) for m in (thinking.opening, thinking.closing))
        found = re.search(rf"({opening}\s*)?({closing}\s*)?\Z", prompt[-ENDING_CHARACTERS:])
        return found[0] if found else ""

    async def _plan(
        self, body: Json, scope: str, start: Start, ending: str, longest_thought: int | None
    ) -> _Plan:
        asked = {name: body.get(name) for name in ReplyRequest.model_fields}
        # The scope is in the key, since how fast tools compile must not reveal who else has them.
        facts = orjson.dumps([scope, asked, start.name, ending[-1:].isspace(), longest_thought])
        if plan := self._plans.get(key := xxh3_128_digest(facts)):
            return plan

        def make() -> _Plan:
            shape, grammar = self._template.shape(ReplyRequest.read(asked), start, ending), ""
            try:
                grammar = reply_grammar(shape, longest_thought)
            except RequestError:  # too large: the calls are then parsed, but not constrained
                if shape.must_call:
                    raise
            unions = (len(schemas.objects(schema)) for schema in shape.tools.values())
            is_slow = not grammar or max(unions) > MOST_QUICK_UNIONS
            size = len(grammar) + BYTES_PER_JSON_BYTE * len(facts) + ENTRY_BYTES
            return _Plan(shape, grammar, is_slow, size)

        plan = await asyncio.to_thread(make)
        with suppress(ValueError):  # larger than the whole cache
            self._plans[key] = plan
        return plan


@lru_cache(64)
def _if_misread(source: str, bos: str, eos: str) -> ChatTemplate | None:
    """The template, if we know its calls and the server's parser can get them wrong."""
    try:
        template = ChatTemplate(source, bos=bos, eos=eos)
    except StartupError:
        return None
    if not (spec := template.tool_format):
        return None
    if isinstance(spec.arguments, JsonArguments | PythonArguments):
        return template if template.thinking and ENDS_THINKING & {*spec.triggers} else None
    return template if spec.triggers or template.answer.before_calls else None
