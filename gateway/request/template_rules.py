"""What a model's chat template accepts, as trial renderings show it."""

import asyncio
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from operator import not_

from engine.protocol.errors import Json, RequestError
from gateway.request import trial_chats
from gateway.request.calls import Post
from gateway.request.fitting.effort import EFFORTS
from gateway.request.fitting.history import repair
from gateway.request.fitting.media import MEDIA
from gateway.request.fitting.prefill import ThinkingTags
from gateway.request.trial_chats import Trial

SYSTEM_REPAIRS = frozenset({"second_system", "late_system"})
TRIALS_AT_ONCE = 3  # each connection holds one of llama-server's few HTTP threads
# Such as `<think>`, `[THINK]`, `<|channel>thought` or `<|channel|>analysis<|message|>`.
OPENING_TAG = re.compile(r"(<[^<>]+>\w*)?<\|message\|>$|(<[^<>]+>|\[[^\[\]]+\])\w*\s*$")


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
    modalities = props.get("modalities", dict.fromkeys(MEDIA.values(), True))
    unread = frozenset(name for name in MEDIA.values() if not modalities.get(name))
    template = _Template(post)
    if not await template.render(trial_chats.chat("user")):
        # Nothing can be learnt, and these do no harm.
        return TemplateRules(SYSTEM_REPAIRS, SYSTEM_REPAIRS, unread_media=unread)
    (without_tools, with_tools), efforts, tags = await asyncio.gather(
        template.repairs(), template.refused_efforts(), template.thinking_tags()
    )
    return TemplateRules(without_tools, with_tools, efforts, tags, unread)


class _Template:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._room = asyncio.Semaphore(TRIALS_AT_ONCE)
        self._lists_tools = False

    async def repairs(self) -> tuple[frozenset[str], frozenset[str]]:
        """Those for a request without tools, and with them."""
        offer = await self.render(trial_chats.chat("user"), trial_chats.TOOLS)
        self._lists_tools = trial_chats.ABOUT in offer
        needed: dict[bool, set[str]] = {False: set(), True: set()}
        for trials in trial_chats.ROUNDS:
            cases = [
                (trial, has_tools)
                for trial in trials
                for has_tools in ((False, True) if trial.depends_on_tools else (trial.has_calls,))
                if not needed[has_tools] & {trial.repair, trial.unless}
            ]
            passed = await asyncio.gather(*(self._passes(t, needed[h], h) for t, h in cases))
            for trial, has_tools in compress(cases, map(not_, passed)):
                for kind in (has_tools,) if trial.depends_on_tools else needed:
                    needed[kind].add(trial.repair)
        return frozenset(needed[False]), frozenset(needed[True])

    async def refused_efforts(self) -> frozenset[str]:
        async def takes(effort: str) -> bool:
            kwargs = {"reasoning_effort": effort, "enable_thinking": True}
            fields = {"chat_template_kwargs": kwargs}
            return bool(await self.render(trial_chats.chat("user"), fields))

        if await takes("unheard-of"):
            return frozenset()
        taken = await asyncio.gather(*map(takes, EFFORTS))
        return frozenset(effort for effort, ok in zip(EFFORTS, taken, strict=True) if not ok)

    async def thinking_tags(self) -> ThinkingTags | None:
        fields = {"chat_template_kwargs": {"enable_thinking": True}}
        question, prefill = trial_chats.chat("user"), trial_chats.THOUGHTFUL_PREFILL
        prompt = await self.render([*question, prefill], fields)
        before, _, rest = prompt.partition(prefill["reasoning_content"])
        closing = rest.partition(prefill["content"])[0].strip()
        if not (closing and (opening := OPENING_TAG.search(before))):
            return None
        tag = opening[0].strip()
        is_opened = (await self.render(question, fields)).rstrip().endswith(tag)
        return ThinkingTags(tag, closing, is_opened)

    async def render(self, messages: list[Json], fields: Json | None = None) -> str:
        """Empty if the template refuses."""
        async with self._room:
            try:
                answer = await self._post(
                    "/apply-template", {"messages": messages} | (fields or {})
                )
            except RequestError:
                return ""
        return str(answer["prompt"])

    async def _passes(self, trial: Trial, needed: Collection[str], has_tools: bool) -> bool:
        fields = trial_chats.TOOLS if has_tools else {}
        prompt = await self.render(repair(trial.messages, needed)[0], fields)
        if not trial.is_whole(prompt):
            return False
        if has_tools and self._lists_tools and trial_chats.ABOUT not in prompt:
            return False
        if trial.against is None:
            return True
        holds, other = trial.against
        return holds(prompt, await self.render(repair(other, needed)[0], fields))
