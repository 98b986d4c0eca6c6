"""Random histories that the APIs allow, and what must hold once they are fitted to a template."""

import itertools
import json
import random
import re

from bench.tools import llama_source
from engine.protocol.errors import RequestError
from gateway.request import rewrites
from gateway.request.calls import CHAT, Call
from gateway.request.fitting.effort import EFFORTS
from gateway.request.template_rules import try_template
from tests.engine.chat.support import GPT_OSS, tool, unquoted

NOT_FOR_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts": "speech",
    "Zyphra-ZONOS3-Mini-tts": "speech",
    "hexgrad-Kokoro-82M-tts": "speech",
    "n4ze3m-tiny-voca-tts": "speech",
    "Qwen3-ASR": "transcription",
    "google-translategemma-4b-it": "translation",
}
REWRITE_THEMSELVES = {
    "Mistral-Small-3.2-24B-Instruct-2506": "moves the tools to the last question",
    "mistralai-Mistral-Nemo-Instruct-2407": "moves the tools and the system prompt there",
    "Qwen3.5-4B": "drops an empty thought once its turn is over",
    "StepFun3.5-Flash": "likewise",
    "deepseek-ai-DeepSeek-V3.2": "likewise",
    "muse-glimmer": "drops its own system prompt at a late system message",
    "unsloth-Apriel-1.5": "likewise",
    GPT_OSS: "drops the text before a call once its turn is over",
}
TOOLS = [tool(name, q={"type": "string", "description": "What"}) for name in ("lookup", "clock")]
THOUGHT = "Hm."  # many templates drop it, once its turn is over
WORD = re.compile(r"word\d{3}")
# These two put text where a later turn may not have it.
UNSTEADY = {"no_user", "system_in_tool_loop"}


def chat_templates():
    files = (llama_source() / "models" / "templates").glob("*.jinja")
    return sorted(file.stem for file in files if file.stem not in NOT_FOR_CHAT)


class Conversation:
    """Every text is a word that is used once, so a prompt shows what was dropped."""

    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), itertools.count()
        self.thinks = self.chance(0.4)

    def requests(self, turns):
        """Each one's history extends that of the one before."""
        fields = {"tools": TOOLS} if self.chance(0.7) else {}
        if self.chance(0.4):
            fields["reasoning_effort"] = self.random.choice(EFFORTS)
        messages = [self.said(self.system_role()) for _ in range(self.random.randrange(3))]
        if self.chance(0.2):
            messages.append(self.said("assistant"))
        if len(messages) != 1 or messages[0]["role"] == "assistant" or self.chance(0.6):
            messages += self.questions()
        for _ in range(turns - 1):
            yield fields | {"messages": messages}
            messages = messages + (self.tool_step() if self.chance(0.6) else self.answer())
        prefills = [self.said("assistant") for _ in range(self.random.choice([0, 0, 0, 1, 2]))]
        yield fields | {"messages": messages + prefills}

    def chance(self, probability):
        return self.random.random() < probability

    def word(self):
        return f"word{next(self._numbers):03}"

    def system_role(self):
        return self.random.choice(["system", "developer"])

    def said(self, role):
        parts = [{"type": "text", "text": self.word()} for _ in range(self.random.randint(1, 2))]
        return {"role": role, "content": parts if self.chance(0.25) else self.word()}

    def questions(self):
        roles = self.random.choices(
            ["user", self.system_role()], [2, 1], k=self.random.randrange(3)
        )
        roles.insert(self.random.randint(0, len(roles)), "user")
        return [self.said(role) | ({"content": ""} if self.chance(0.05) else {}) for role in roles]

    def reply(self):
        message = self.said("assistant")
        if self.thinks and self.chance(0.7):
            message["reasoning_content"] = THOUGHT
        elif self.chance(0.15):
            message |= dict.fromkeys(["reasoning_content", "tool_calls", "refusal"])
        if self.chance(0.2):
            refusal = [{"type": "refusal", "refusal": self.word()}]
            message["content"] = self.random.choice(["", None, refusal])
        return message

    def answer(self):
        return [self.reply() for _ in range(1 + self.chance(0.2))] + self.questions()

    def call(self):
        number, whole = next(self._numbers), json.dumps({"q": self.word()})
        id_ = self.random.choice(
            [f"abcdef{number:03}", f"call_{number}", f"toolu_01A-{number:020}"]
        )
        arguments = self.random.choice([whole] * 5 + [whole[:-2], "", "{}", f'["{self.word()}"]'])
        function = {"name": self.random.choice(["lookup", "clock"]), "arguments": arguments}
        return {"id": id_, "type": "function", "function": function}

    def tool_step(self):
        calls = [self.call() for _ in range(self.random.choice([1, 1, 2, 3]))]
        caller = self.reply() | {"tool_calls": calls}
        if self.chance(0.6):
            caller["content"] = self.random.choice([None, ""])
        results = [
            self.said("tool")
            | {"tool_call_id": call["id"]}
            | ({"name": call["function"]["name"]} if self.chance(0.2) else {})
            | ({"content": ""} if self.chance(0.1) else {})
            for call in calls
        ]
        if self.chance(0.3):
            self.random.shuffle(results)
        if self.chance(0.1):  # the user interrupts a call
            results[-1:] = self.questions() + results[-1:] * self.chance(0.5)
        before = [self.reply()] if self.chance(0.1) else []
        return [*before, caller, *results, *(self.questions() if self.chance(0.3) else [])]


async def faults(post, rules, requests):
    """What goes wrong with a conversation's requests, each as a kind and the request."""
    found, earlier, earlier_stem = [], None, ""
    for body in requests:
        call = rewrites.fit_to_template(Call(CHAT, body), rules)
        messages = call.body["messages"]
        try:
            prompt = (await post("/apply-template", call.body))["prompt"]
        except RequestError as error:
            return [*found, ("refused", error.message, body)]
        if lost := set(WORD.findall(json.dumps(body))) - set(WORD.findall(prompt)):
            found.append(("dropped", sorted(lost), body))
        if re.search(r"""text\\?['"]: ?\\?['"]word""", prompt):
            found.append(("mangled", prompt, body))
        if earlier and not UNSTEADY & {*earlier.rewrites, *call.rewrites}:
            start = earlier.body["messages"]
            if messages[: len(start)] != start:
                found.append(("history changed", messages, body))
            elif not (prompt.startswith(earlier_stem) or THOUGHT in json.dumps(body)):
                found.append(("prompt changed", (earlier_stem, prompt), body))
        earlier = call
        earlier_stem = prompt[: max((word.end() for word in WORD.finditer(prompt)), default=0)]
    return found


async def check(name, post, conversations):
    """Learns the template's rules as the gateway does, and then tries random conversations."""
    rules = await try_template(post, {})
    excused = {"prompt changed"} if name in REWRITE_THEMSELVES else set()
    if name == GPT_OSS:  # it counts the text before a call as thinking, and drops it with that
        excused.add("dropped")
    for seed in range(conversations):
        found = await faults(post, rules, Conversation(f"{name}{seed}").requests(4))
        assert not [fault for fault in found if fault[0] not in excused]


def on_engine(chat):
    """Stands for a worker's `/apply-template`."""

    async def post(_, body):
        no_calls = {} if chat.supports_tools else {"tool_choice": "none"}
        return {"prompt": chat.prepare(body | no_calls, unquoted).prompt}

    return post
