"""Our prompts, against those that llama-server makes from the same templates."""

import re
from contextlib import contextmanager

import pytest

from tests.engine.chat import support
from tests.engine.chat.support import BOS, QUESTION, calling, prepare, results, template_path, tool
from tests.support.servers import llama_server, post

SYSTEM = {"role": "developer", "content": "Be <brief> & kind."}
ANSWER = {"role": "assistant", "content": "Sunny.", "reasoning_content": "Look outside."}
FOLLOW_UP = {"role": "user", "content": [{"type": "text", "text": "Et à Oslo ?"}], "extra": 1}
CALL = calling(("weather", {"town": "Tromsø", "days": 2}), reasoning_content="Ask.")
WEATHER = tool(
    "weather",
    ["town"],
    town={"type": "string", "description": "Its <name>"},
    days={"type": "integer", "description": "How many", "maximum": 7},
)
WEATHER["function"]["strict"] = True
# Older releases of llama-server need to be told these through the template's own variables.
KEEP = {"clear_thinking": False, "drop_thinking": False}
EFFORT = {"reasoning_effort": "high"}
REQUESTS = {
    "question": {"messages": [QUESTION]},
    "history": {"messages": [SYSTEM, QUESTION, ANSWER, FOLLOW_UP], "chat_template_kwargs": KEEP},
    "effort": {"messages": [QUESTION], "chat_template_kwargs": EFFORT},
    "no thinking": {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {"messages": [SYSTEM, QUESTION], "tools": [WEATHER]},
    "tool result": {"messages": [SYSTEM, QUESTION, CALL, *results(CALL)], "tools": [WEATHER]},
    "prefill": {"messages": [QUESTION, {"role": "assistant", "content": "It is"}]},
}


@contextmanager
def apply_template(model, name):
    flags = ("-c", 256, "--jinja", "--chat-template-file", template_path(name))
    with llama_server(model, *flags) as server:
        yield lambda body: post(server, "/apply-template", body).json()["prompt"]


def without_explained_differences(name, case, prompt):
    # llama-server takes the BOS token off, and puts it back when it tokenizes.
    prompt = prompt.removeprefix(BOS)
    if name in (support.R1, support.V3_1):
        # These templates never list the tools. llama-server leaves the model to guess them.
        prompt = re.sub(r"\n\n## Tools\n.*\n[^｜]*}", "", prompt)
    if name == support.R1:
        # Its template follows a call with an empty message, unless the content is null.
        prompt = prompt.replace("<｜Assistant｜><｜end▁of▁sentence｜>", "")
    if case == "prefill" and name in (support.GLM_4_6, support.R1, support.V4):
        # Before a prefill, we write the empty thought as the template begins a reply.
        prompt = re.sub(r"\n?(<think>)?\n?</think>", "</think>", prompt)
    return prompt


@pytest.mark.parametrize("name", support.FAMILIES)
def test_prompts_equal_those_of_llama_server(name, models):
    with apply_template(models["full"], name) as theirs:
        for case, body in REQUESTS.items():
            ours = without_explained_differences(name, case, prepare(name, **body).prompt)
            assert ours == without_explained_differences(name, case, theirs(body)), case
