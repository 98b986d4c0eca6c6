"""Every valid history is served, whatever the model's template."""

import pytest

from gateway.backends.client import Client
from tests.engine.chat import support
from tests.engine.chat.support import calling, results, template_path
from tests.support import histories
from tests.support.histories import TOOLS
from tests.support.servers import chat, eventually, gateway, post, system, through, user

# The packaged build analyses its template anew for each request, so it gets a few hard ones.
HARD = [support.MISTRAL_SMALL, support.GPT_OSS, support.LLAMA, "google-gemma-2-2b-it"]
CASES = [("matching", name) for name in histories.chat_templates()]
CASES += [("packaged", name) for name in HARD]
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}]


def template(name):
    return "--chat-template-file", template_path(name)


def reply(content):
    return {"role": "assistant", "content": content}


def prompt_of(server, *messages):
    response = post(server, "/apply-template", {"messages": messages})
    assert response.status_code == 200, response.text
    return response.json()["prompt"]


@pytest.mark.parametrize(("build", "name"), CASES)
async def test_random_histories(start, models, name):
    with start(models["full"], "-c", 256, "--jinja", *template(name)) as server:
        client = Client(server.url)
        try:
            await histories.check(name, client.post, conversations=8)
        finally:
            await client.close()


@pytest.mark.parametrize("build", ["packaged"])
def test_both_kinds_of_backend_serve_a_hard_history_and_reuse_it(start, models):
    cut = calling(("lookup", {}), ("clock", {}))
    for call, arguments in zip(cut["tool_calls"], ['{"q": "unfin', ""], strict=True):
        call["id"] += "_too_long"
        call["function"]["arguments"] = arguments
    history = [system("a"), system("b"), reply("Hi"), user(IMAGE), user("c"), cut, *results(cut)]
    flags = template(support.MINISTRAL)
    with (
        start(models["full"], "-c", 2048, "-np", 1, "--jinja", *flags, "--alias", "theirs") as up,
        gateway("--model", models["full"], "--ctx", 2048, *flags, *through(up)) as server,
    ):
        for model in ("full", "theirs"):
            first = chat(server, history, model=model, tools=TOOLS, ignore_eos=False, max_tokens=1)
            later = [*history, user("d"), system("e")]
            second = chat(server, later, model=model, tools=TOOLS, ignore_eos=False, max_tokens=1)
            assert second.cached >= first.prompt

            body = {"model": model, "messages": [*history, user(IMAGE)]}
            refused = post(server, "/v1/chat/completions", body)
            assert refused.status_code == 400 and "cannot read images" in refused.text

        def counted(rewrite):
            return server.metric("warmslot_rewrites_total", rewrite=rewrite)

        eventually(lambda: counted("old_media") == 4)
        assert [*map(counted, ["two_users", "user_after_result", "several_calls"])] == [4, 2, 0]


def test_prefills_and_the_switches(start, models):
    late = [user("q"), system("Hurry")]
    with start(models["full"], "-c", 256, "--jinja", *template(support.QWEN_3_5)) as upstream:
        with gateway(*through(upstream), "--no-rewrite-late-system") as server:
            for prefill in ("<think>\nFirst,", "<think>\n", ""):
                ending = "q<|im_end|>\n<|im_start|>assistant\n" + (prefill or "<think>\n")
                assert prompt_of(server, user("q"), reply(prefill)).endswith(ending)
            assert prompt_of(server, user("q"), reply("a"), reply("It is")).endswith("It is")
            assert "haiku" in prompt_of(server, system("A haiku"))
            assert "at the beginning" in post(server, "/apply-template", {"messages": late}).text
        with gateway(*through(upstream), "--no-fit-history") as server:
            assert "q\nHurry" in prompt_of(server, *late)
            lone = {"messages": [system("A haiku")]}
            assert "No user query" in post(server, "/apply-template", lone).text
