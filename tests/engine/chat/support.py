"""Real templates, a made-up vocabulary for each, and a client's view of a reply."""

import json
import re
import sys
from functools import cache
from itertools import count, pairwise
from os.path import commonprefix

import numpy as np

from bench.tools import llama_source
from engine.chat import Chat, Constraints

BOS, EOS = "<s>", "<|im_end|>"  # as in the tiny models

# One template for each way of writing calls, and the text that ends its assistant's turn.
FAMILIES = {
    "Qwen-Qwen2.5-7B-Instruct": "<|im_end|>",
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "<|im_end|>",
    "Qwen3-Coder": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "meta-llama-Llama-3.1-8B-Instruct": "<|eot_id|>",
    "mistralai-Mistral-Nemo-Instruct-2407": EOS,
    "Mistral-Small-3.2-24B-Instruct-2506": EOS,
    "mistralai-Ministral-3-14B-Reasoning-2512": EOS,
    "openai-gpt-oss-120b": "<|call|>",
    "google-gemma-4-31B-it": "<|tool_response>",
    "GLM-4.6": "<|observation|>",
    "GLM-4.7-Flash": "<|observation|>",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<｜end▁of▁sentence｜>",
    "deepseek-ai-DeepSeek-V3.1": "<｜end▁of▁sentence｜>",
    "deepseek-ai-DeepSeek-V3.2": "<｜end▁of▁sentence｜>",
    "deepseek-ai-DeepSeek-V4": "<｜end▁of▁sentence｜>",
}
QWEN_2, QWEN_3, HERMES, QWEN_CODER, QWEN_3_5, LLAMA, NEMO, *_ = FAMILIES
*_, MISTRAL_SMALL, MINISTRAL, GPT_OSS, GEMMA, GLM_4_6, GLM_4_7, R1, V3_1, V3_2, V4 = FAMILIES

MARKERS = [
    *["<think>", "</think>", "<tool_call>", "</tool_call>"],
    *["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    *["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    *["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"],
    *["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
    *["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁sep｜>", "｜DSML｜"],
    *["<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"],
]

QUESTION = {"role": "user", "content": "What now?"}


class Vocabulary:
    """Every byte and an end token, with the markers as `control` or `user` tokens, or as `text`."""

    END = 256

    def __init__(self, markers):
        words = [] if markers == "text" else MARKERS
        self.special = {word: self.END + 1 + index for index, word in enumerate(words)}
        self.pieces = [bytes([b]) for b in range(256)] + [w.encode() for w in [EOS, *words]]
        control = list(self.special.values()) if markers == "control" else []
        self.constraints = Constraints(lambda: self.pieces, control, [self.END], list)

    def tokens(self, text):
        pieces = re.split(f"({'|'.join(map(re.escape, MARKERS))})", text)
        return [t for p in pieces for t in ([self.special[p]] if p in self.special else p.encode())]

    def allowed(self, constraint):
        logits = np.zeros(len(self.pieces), np.float32)
        constraint.mask(logits)
        return logits == 0

    def accepts(self, grammar, text):
        constraint = self.constraints.compile(grammar)
        for token in [*self.tokens(text), self.END]:
            if not self.allowed(constraint)[token]:
                return False
            constraint.accept(token)
        return True

    def babble(self, grammar, seed, opening=b""):
        """What a model that knows nothing writes under the grammar. It must come to an end."""
        constraint, random = self.constraints.compile(grammar), np.random.default_rng(seed)
        text = opening
        for byte in opening:
            constraint.accept(byte)
        for _ in range(2000):
            token = int(random.choice(np.flatnonzero(self.allowed(constraint))))
            if token == self.END:
                return text.decode()
            constraint.accept(token)
            text += self.pieces[token]
        raise AssertionError(f"no end to {text!r}")


vocabulary = cache(Vocabulary)


def template_path(name):
    return llama_source() / "models" / "templates" / f"{name}.jinja"


def chat_from(source, markers="text"):
    return Chat(source, bos=BOS, eos=EOS, special=vocabulary(markers).special)


@cache
def chat_for(name, markers="text"):
    return chat_from(template_path(name).read_text(), markers)


def unquoted(value):
    return value


def prepare(chat, **body):
    chat = chat_for(chat) if isinstance(chat, str) else chat
    return chat.prepare({"messages": [QUESTION]} | body, unquoted)


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"Runs {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def calling(*calls, **fields):
    """An assistant message that makes `calls`, each a name and its arguments."""
    tool_calls = [
        {
            "id": f"callid{index:03}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls, **fields}


def results(message):
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": "done"}
        for call in message["tool_calls"]
    ]


def read(turn, pieces):
    """The reasoning, content and calls (each a name and its JSON text) that a client gathers."""
    parser = turn.parser()
    deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.finish()
    calls = []
    for [call] in (delta["tool_calls"] for delta in deltas if "tool_calls" in delta):
        if call["index"] == len(calls):
            assert call["id"]
            assert call["type"] == "function"
            calls.append((call["function"]["name"], call["function"]["arguments"]))
        else:
            assert call == {"index": len(calls) - 1, "function": call["function"]}
            [fragment] = call["function"].values()
            calls[-1] = (calls[-1][0], calls[-1][1] + fragment)
    assert parser.called_tools == bool(calls)
    reasoning, content = (
        "".join(delta.get(field, "") for delta in deltas)
        for field in ("reasoning_content", "content")
    )
    return reasoning, content, calls


def written_by_template(name, message, tools, **body):
    """The assistant's `message` as the template writes it into the history."""
    before = prepare(name, tools=tools, **body).prompt
    after = prepare(name, tools=tools, messages=[QUESTION, message, *results(message)], **body)
    # The two may part inside a marker, since templates close an empty thought in several ways.
    shared = re.sub(r"<[^<>]*$", "", shared_start([before, after.prompt]))
    text = after.prompt.removeprefix(shared).partition(FAMILIES[name])[0]
    return text if message.get("reasoning_content") else text.rpartition("</think>")[2]


def function_calls(work):
    """A measure of work that no busy machine changes."""
    calls, before = count(), sys.getprofile()
    sys.setprofile(lambda _, event, __: event in ("call", "c_call") and next(calls))
    try:
        work()
    finally:
        sys.setprofile(before)
    return next(calls)


def shared_start(texts):
    return commonprefix(texts)  # noqa: RUF071 - these are not paths


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


def cut(text, points):
    edges = [0, *sorted(point % (len(text) + 1) for point in points), len(text)]
    return [text[start:stop] for start, stop in pairwise(edges)]
