"""Finds out what a process does by trying it, in a slot whose contents are not needed."""

import random
from typing import Any, Literal

import numpy as np

from engine.protocol.errors import Json, RequestError
from engine.protocol.tokens import Tokens, as_tokens
from gateway.backends.llama_server.api import UNUSED_SEED, Api
from gateway.backends.profile import digest

RamSearch = Literal["never", "if dissimilar", "even if similar"]
"""When a request that names a slot may be given a prompt from the server's RAM cache instead."""

SIMILAR_ONE_IN = 8  # a slot with that part of a prompt is similar; the default `-sps` is a tenth
CANARY = as_tokens(range(40, 232, 4))  # in every vocabulary, and the start of no real prompt
CANARY_PROBABILITIES = 8


class Trials:
    def __init__(self, api: Api, slot: int, *, is_unused: bool) -> None:
        self._api = api
        self._slot = slot
        self._mark = {"seed": UNUSED_SEED} if is_unused else {}

    async def occupy(self) -> None:
        await self._run(CANARY[:1], cache_prompt=False)

    async def is_still_occupied(self) -> bool:
        return await self.reused(_longer(CANARY[:1], 1)) > 0

    async def canary(self) -> str:
        """A digest of the log-probabilities after a fixed prompt, bit for bit.

        On an idle server they do not depend on its threads, its slots or its batch size. They do
        on the weights, RoPE, default adapters, control vectors, KV types and kernels.
        """
        # A token that is half a character would come without its probabilities.
        letter = (await self._api.backend.post("/tokenize", {"content": "a"}))["tokens"][-1]
        asked = {"n_probs": CANARY_PROBABILITIES, "logit_bias": [[letter, 1000]]}
        reply = await self._run(CANARY, cache_prompt=False, **asked)
        likeliest = reply["completion_probabilities"][0]["top_logprobs"]
        scores = [(token["id"], token["logprob"]) for token in likeliest]
        is_telling = len({score for _, score in scores}) > 1
        profile = self._api.backend.profile  # a file fits only a server with as many slots
        return digest(profile.identity, profile.slots, scores)[:16] if is_telling else ""

    async def ram_search(self) -> RamSearch:
        """Push a prompt out of the slot, and see when it comes back."""
        prompt = _made_up(2 * SIMILAR_ONE_IN)
        opening = len(prompt) // SIMILAR_ONE_IN
        await self._run(prompt[:-1], cache_prompt=False)
        if await self.reused(prompt) <= opening:  # so a search would not show, and we assume one
            return "even if similar"
        await self._run(_longer(prompt[:opening], 1), cache_prompt=False)
        if await self.reused(_longer(prompt, 1)) > opening:
            return "even if similar"
        await self.occupy()
        return "if dissimilar" if await self.reused(_longer(prompt, 2)) else "never"

    async def keeps_adapters_apart(self) -> bool:
        """Older builds reuse an adapter's tokens without it, from a slot and from RAM."""
        adapted = {"lora": [{"id": 0, "scale": 0.123}], "cache_prompt": False}
        first, second = np.split(_made_up(16), 2)
        await self._run(first, **adapted)
        if await self.reused(_longer(first, 1)):
            return False
        await self._run(second, **adapted)
        await self.occupy()
        if await self.reused(_longer(second, 1)):
            return False
        await self.occupy()
        return await self.reused(_longer(second, 2)) > 0  # or the RAM cache was never reached

    async def reused(self, prompt: Tokens) -> int:
        return int((await self._run(prompt))["timings"]["cache_n"])

    async def _run(self, prompt: Tokens, **fields: Any) -> Json:
        return await self._api.compute(self._slot, prompt, **self._mark, **fields)


async def keeps_embedded_texts(api: Api, *, is_unused: bool) -> bool | None:
    """Older builds leave such a text in a slot of their own choice, and reuse it."""
    text, before = _made_up(8), await api.slots()
    try:
        await api.backend.post("/embedding", {"content": text.tolist()})
        after = await api.slots()
        used = [new.number for old, new in zip(before, after, strict=True) if new.task != old.task]
        if len(used) != 1:
            return None
        is_cleared = after[used[0]].tokens == 0
        reused = await Trials(api, used[0], is_unused=is_unused).reused(_longer(text, 1))
        return reused > 0 or not is_cleared
    except RequestError:  # a model that cannot go on from a text has no KV
        return False


def _made_up(length: int) -> Tokens:
    """The RAM cache may still have what an earlier trial left there."""
    return as_tokens(random.sample(range(CANARY[0] + 1, 256), length))


def _longer(prompt: Tokens, by: int) -> Tokens:
    """Window and hybrid models can go on from a prompt, but cannot repeat its last token."""
    return np.concatenate([prompt, as_tokens([1] * by)])
