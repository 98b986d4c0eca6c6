"""SmolLM2, fetched and converted as `make run` does it."""

import asyncio
import json

import openai
import platformdirs
import pytest

from gateway.backends.local.workers import fetch_model
from tests.engine.chat.support import QWEN_2, calling, template_path, tool
from tests.support.servers import chat, gateway, post, system, talking, user

PROSE = "The harbour master logs every ship, its cargo and its crew before the tide turns. "


@pytest.fixture(scope="module")
def model():
    cache = platformdirs.user_cache_path("warmslot")
    return asyncio.run(fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", cache))


@pytest.fixture(scope="module")
def smol(model):
    with gateway("--model", model, "--threads", 2, "--kv-tokens", 8192) as server:
        yield server


def test_the_openai_sdk_holds_a_streamed_conversation_that_is_cached(smol):
    client = openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none")
    history, usages = [], []
    for question in ("What is the capital of France?", "And of Italy?"):
        history.append(user(question))
        options = {"max_tokens": 40, "temperature": 0, "stream_options": {"include_usage": True}}
        chunks = list(
            client.chat.completions.create(model="x", messages=history, stream=True, **options)
        )
        said = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        history.append({"role": "assistant", "content": said})
        usages.append(chunks[-1].usage)

    assert "Paris" in history[1]["content"] and "Italy" in history[3]["content"]
    assert usages[1].prompt_tokens_details.cached_tokens >= usages[0].total_tokens - 1


@pytest.mark.parametrize("run", ["a", " ", "\n", "1", "-", "😀", "\0"])
def test_a_long_run_of_one_character_does_not_crash_the_tokenizer(smol, run):
    assert post(smol, "/tokenize", {"content": run * 200_000}).status_code == 200


def test_a_call_on_auto_is_held_to_its_schema_against_the_model_s_habit(model):
    unit = {"type": "string", "enum": ["celsius", "fahrenheit"]}
    history = [user("Read it."), calling(("temp", {"unit": "kelvin"}))] * 3 + [user("Read it.")]
    with gateway("--model", model, "--chat-template-file", template_path(QWEN_2)) as server:
        tools = [tool("temp", ["unit"], unit=unit)]
        reply = chat(server, history, tools=tools, max_tokens=40, ignore_eos=False)
    [call] = reply.message["tool_calls"]
    assert json.loads(call["function"]["arguments"])["unit"] in unit["enum"]


def check_determinism(server, messages):
    def ask(**fields):
        options = {"seed": 11, "temperature": 0.9, "logprobs": True, "top_logprobs": 5}
        reply = chat(server, messages, deterministic=True, max_tokens=12, **options | fields)
        return reply.body["choices"], reply.body["timings"]["warmslot"]["reused"]

    chat(server, messages)  # ordinary KV for the same prompt must be left alone
    cold, reused = ask()
    assert reused == {}
    warm, reused = ask()
    assert reused["ram"] >= 128
    with talking(server):
        beside_others, _ = ask(cache_prompt=False)
    server.stop()
    server.start()
    restored, reused = ask()
    assert reused["disk"] >= 128
    assert cold == warm == beside_others == restored


def test_deterministic_requests_are_bit_identical(smol):
    check_determinism(smol, [system(PROSE * 18), user("Tell me about the harbour.")])


def test_deterministic_requests_are_bit_identical_on_each_kind_of_model(models, kind):
    with gateway("--model", models[kind]) as server:
        check_determinism(server, [system(PROSE * 5), user(PROSE * 4)])
