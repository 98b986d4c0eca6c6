"""Mixed traffic through two gateways, with every answer checked against a cold run."""

import asyncio
import itertools
import json
import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import aiohttp
import numpy as np

from bench import neighbours
from engine.llama.context import Context
from engine.llama.model import Model
from engine.protocol.settings import ModelSettings
from engine.protocol.tokens import Run
from engine.sampling.sampler import log_softmax
from tests.support.servers import text, user
from tests.support.tiny_models import TOKENS

UPSTREAMS_ONLY = "far"
REPLY_TOKENS = 12
LONGEST_HISTORY = 900
HANG_SECONDS = 90
HEAVY_SECONDS = 2
TOLERANCE = 0.005
# Some dialects trim spaces, which would hide the tokens that the model really chose.
SPACE = TOKENS.index("▁")
GREEDY = {"temperature": 0, "ignore_eos": True, "logit_bias": [[SPACE, False]]}


def _chat_text(event):
    choice = (event.get("choices") or [{}])[0]
    return (choice.get("delta") or choice.get("message") or {}).get("content")


def _anthropic_text(event):
    blocks = event.get("content") or [event.get("delta") or {}]
    return "".join(block.get("text", "") for block in blocks)


def _responses_text(event):
    if event.get("type") == "response.output_text.delta":
        return event["delta"]
    return "".join(part["text"] for item in event.get("output", []) for part in item["content"])


# The route, the field for the messages, the fields for the length, and how to read the text.
DIALECTS = [
    (
        "/v1/chat/completions",
        "messages",
        {"max_tokens": REPLY_TOKENS, "logprobs": True, "top_logprobs": 1},
        _chat_text,
    ),
    ("/v1/messages", "messages", {"max_tokens": REPLY_TOKENS}, _anthropic_text),
    ("/v1/responses", "input", {"max_output_tokens": REPLY_TOKENS}, _responses_text),
    (
        "/api/chat",
        "messages",
        {"options": {"num_predict": REPLY_TOKENS}},
        lambda e: e["message"]["content"],
    ),
]


class ColdRun:
    def __init__(self, path):
        self._model = Model(path, settings := ModelSettings(threads=1))
        self._context = Context(self._model, settings, cells=2048, sequences=1, batch=2048)

    def check(self, messages, reply, logprobs, backend):
        turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
        whole = f"{turns}<|im_start|>assistant\n{reply}"
        tokens = self._model.vocabulary.tokenize(whole, add_special=True, parse_special=True)
        self._context.clear(0)
        rows = map(log_softmax, self._context.decode([Run(0, 0, tokens[:-1], REPLY_TOKENS)]))
        assert len(reply) == REPLY_TOKENS, reply
        for number, (row, token) in enumerate(zip(rows, tokens[-REPLY_TOKENS:], strict=True)):
            assert row[token] > np.delete(row, [2, SPACE]).max() - TOLERANCE, (
                backend,
                messages,
                reply,
            )
            gap = abs(row[token] - logprobs[number]) if logprobs else 0
            assert gap < TOLERANCE, (backend, number, gap)


class Traffic:
    def __init__(self, gateways, keys, model):
        self.outcomes, self.backends, self.heavy = Counter(), Counter(), Counter()
        self._gateways, self._keys = gateways, keys
        self._cold, self._checker = ColdRun(model), ThreadPoolExecutor(1)

    async def converse(self, seed, until):
        """One client's conversations, which continue, branch and begin anew."""
        chance, histories = random.Random(seed), defaultdict(list)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(HANG_SECONDS)) as http:
            while not until.is_set():
                key, model = chance.choice(self._keys), chance.choice(["full", UPSTREAMS_ONLY])
                history = histories[key, model]
                if chance.random() < 0.15:
                    del history[2 * chance.randrange(len(history) // 2 + 1) :]
                if sum(len(message["content"]) + 12 for message in history) > LONGEST_HISTORY:
                    history.clear()
                shared = "" if history else text(chance.randrange(3), 300)
                asked = [*history, user(shared + "Q" + text(chance.random(), 40) + "Q")]
                if reply := await self._ask(http, chance, key, model, asked):
                    histories[key, model] = [*asked, {"role": "assistant", "content": reply}]

    async def be_heavy(self, until):
        """Each of the heaviest requests in turn, and then a lull."""
        chance, kinds = random.Random(0), list(neighbours.HEAVY.values())
        async with neighbours.session("heavy") as http:
            for neighbour in itertools.cycle(kinds):
                if until.is_set():
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEAVY_SECONDS):
                        await neighbour.run(http, chance.choice(self._gateways).url, self.heavy)
                await asyncio.sleep(HEAVY_SECONDS / 2)

    async def _ask(self, http, chance, key, model, messages):
        path, field, limit, read = chance.choice(DIALECTS)
        body = GREEDY | limit | {"model": model, field: messages, "stream": chance.random() < 0.6}
        url, headers = chance.choice(self._gateways).url + path, {"x-api-key": key}
        gives_up = asyncio.timeout(chance.random() / 20 if chance.random() < 0.08 else None)
        try:
            async with gives_up, http.post(url, json=body, headers=headers) as response:
                lines = (await response.text()).split("\n")
        except TimeoutError:
            assert gives_up.expired(), "a request hung"
            self.outcomes["cancelled"] += 1
            return None
        events = [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]
        if error := events[-1].get("error") or events[-1].get("response", {}).get("error"):
            assert response.status in (200, 502, 503), (error, self._logged_errors())
            assert error if isinstance(error, str) else error["message"]
            self.outcomes["error"] += 1
            return None
        assert response.status == 200
        reply = "".join(read(event) or "" for event in events)
        choices = (choice for event in events for choice in event.get("choices", []))
        scores = [
            s["logprob"] for c in choices for s in (c.get("logprobs") or {}).get("content", [])
        ]
        answer = (messages, reply, scores, response.headers.get("X-Warmslot-Backend"))
        await asyncio.wrap_future(self._checker.submit(self._cold.check, *answer))
        self.outcomes["correct"] += 1
        self.backends[answer[-1]] += 1
        return reply

    def _logged_errors(self):
        lines = (line for one in self._gateways for line in one.output.splitlines())
        return [line for line in lines if line.startswith("ERROR")]
