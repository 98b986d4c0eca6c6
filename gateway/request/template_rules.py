"""What a model's chat template accepts, as trial renderings show it."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from engine.protocol.errors import Json, RequestError
from gateway.request import trial_chats
from gateway.request.fitting.history import repair
from gateway.request.fitting.media import MEDIA
from gateway.request.fitting.thinking import EFFORTS, ThinkingTags
from gateway.request.trial_chats import Trial

SYSTEM_REPAIRS = frozenset({"second_system", "late_system"})
TRIALS_AT_ONCE = 3  # each connection holds one of llama-server's few HTTP threads
# Such as `<think>`, `[THINK]`, `<|channel>thought` or `<|channel|>analysis<|message|>`.
OPENING_TAG = re.compile(r"(<[^<>]+>\w*)?<\|message\|>$|(<[^<>]+>|\[[^\[\]]+\])\w*\s*$")

Post = Callable[[str, Json], Awaitable[Any]]


@dataclass(frozen=True)
class TemplateRules:
    repairs: frozenset[str] = frozenset()
    """Those of `fitting.history` that a request without tools needs."""
    repairs_with_tools: frozenset[str] = frozenset()
    """Tools change what a template does, and a model may even have a second one for them."""
    refused_efforts: frozenset[str] = frozenset()
    thinking_tags: ThinkingTags | None = None
    unread_media: frozenset[str] = frozenset()

    def __or__(self, other: "TemplateRules") -> "TemplateRules":
        """For a request that may go to either backend."""
        return TemplateRules(
            self.repairs | other.repairs,
            self.repairs_with_tools | other.repairs_with_tools,
            self.refused_efforts | other.refused_efforts,
            self.thinking_tags if self.thinking_tags == other.thinking_tags else None,
            self.unread_media | other.unread_media,
        )


async def try_template(post: Post, props: Json) -> TemplateRules:
    modalities = props.get("modalities", {})
    unread = frozenset(name for name in MEDIA.values() if not modalities.get(name))
    template = _Template(post)
    return TemplateRules(
        *await asyncio.gather(
            template.repairs({}),
            template.repairs(trial_chats.TOOLS),
            template.refused_efforts(),
            template.thinking_tags(),
        ),
        unread_media=unread,
    )


class _Template:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._room = asyncio.Semaphore(TRIALS_AT_ONCE)

    async def repairs(self, fields: Json) -> frozenset[str]:
        if not await self._render(trial_chats.chat("user"), fields):
            return SYSTEM_REPAIRS  # nothing can be learnt, and most templates want these
        needed: set[str] = set()
        for trials in trial_chats.ROUNDS:
            trials = [trial for trial in trials if not needed & {trial.repair, trial.unless}]
            passed = await asyncio.gather(*(self._passes(t, needed, fields) for t in trials))
            needed |= {t.repair for t, ok in zip(trials, passed, strict=True) if not ok}
        return frozenset(needed)

    async def refused_efforts(self) -> frozenset[str]:
        async def takes(effort: str) -> bool:
            kwargs = {"reasoning_effort": effort, "enable_thinking": True}
            fields = {"chat_template_kwargs": kwargs}
            return bool(await self._render(trial_chats.chat("user"), fields))

        if await takes("unheard-of"):
            return frozenset()
        taken = await asyncio.gather(*map(takes, EFFORTS))
        return frozenset(effort for effort, ok in zip(EFFORTS, taken, strict=True) if not ok)

    async def thinking_tags(self) -> ThinkingTags | None:
        fields = {"chat_template_kwargs": {"enable_thinking": True}}
        question, prefill = trial_chats.chat("user"), trial_chats.THOUGHTFUL_PREFILL
        prompt = await self._render([*question, prefill], fields)
        before, _, rest = prompt.partition(prefill["reasoning_content"])
        closing = rest.partition(prefill["content"])[0].strip()
        if not (closing and (opening := OPENING_TAG.search(before))):
            return None
        tag = opening[0].strip()
        is_opened = (await self._render(question, fields)).rstrip().endswith(tag)
        return ThinkingTags(tag, closing, is_opened)

    async def _passes(self, trial: Trial, needed: Collection[str], fields: Json) -> bool:
        prompt = await self._render(repair(trial.messages, needed)[0], fields)
        if not trial.is_whole(prompt):
            return False
        return not trial.unlike or prompt != await self._render(
            repair(trial.unlike, needed)[0], fields
        )

    async def _render(self, messages: list[Json], fields: Json) -> str:
        """Empty if the template refuses."""
        async with self._room:
            try:
                answer = await self._post("/apply-template", {"messages": messages} | fields)
            except RequestError:
                return ""
        return str(answer["prompt"])
