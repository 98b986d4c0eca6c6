"""The engine's LoRA adapters, with llama-server as the reference."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from tests.support.servers import (
    LOGPROBS,
    chat,
    eventually,
    gateway,
    post,
    records,
    system,
    text,
    user,
)
from tests.support.teams import TOLERANCE, cold

KEY = "a-key-for-this-test-only"
CHOICES = [
    {},
    {"lora": [{"id": 0, "scale": 1}]},
    {"lora": [{"id": 1, "scale": 0.7}]},
    {"lora": [{"id": 0, "scale": -0.5}, {"id": 1, "scale": 1}]},
    {"lora": [{"id": 1, "scale": 0}]},
]


@pytest.fixture
def config(models, adapters, tmp_path):
    first, second = adapters
    (path := tmp_path / "warmslot.toml").write_text(
        f'[[model]]\nsource = "{models["full"]}"\nctx = 2048\n'
        f'lora = ["{first}", {{ path = "{second}", scale = 0.5 }}]\n'
    )
    return path


@pytest.mark.parametrize("build", ["matching"])
def test_two_adapters_in_concurrent_use_agree_with_llama_server(start, models, adapters, config):
    opening = [system(text(1, 200)), user("Hello")]

    def two_turns(fields):
        history = [*opening, chat(server, opening, max_tokens=60, **fields).message, user("More")]
        return history, chat(server, history, **LOGPROBS, **fields)

    with gateway("--config", config) as server, ThreadPoolExecutor(len(CHOICES)) as threads:
        histories, answers = zip(*threads.map(two_turns, CHOICES), strict=True)
        refused = post(server, "/v1/completions", {"prompt": "Hi", "lora": [{"id": 2}]})
    flags = ("--lora", adapters[0], "--lora-scaled", f"{adapters[1]}:0.5")
    with start(models["full"], *flags) as peer:
        for history, answer, fields in zip(histories, answers, CHOICES, strict=True):
            assert answer.computed < 30
            expected = cold(peer, history, **fields)
            assert answer.top_logprobs == pytest.approx(expected, abs=TOLERANCE)
        alone = [cold(peer, opening, **fields) for fields in CHOICES]

    assert all(a != pytest.approx(b, abs=5 * TOLERANCE) for a, b in combinations(alone, 2))
    assert refused.status_code == 400 and "ids from 0 to 1" in refused.text


def test_the_index_knows_a_prompt_by_the_adapters_in_effect(config):
    messages = [system(text(1, 300)), user("Hello")]
    defaults = {"lora": [{"id": 1, "scale": 0.5}, {"id": 0, "scale": 1.0}]}
    with gateway("--config", config) as server:
        for fields in ({}, defaults, CHOICES[1]):
            chat(server, messages, **fields)
        eventually(lambda: len(records(server)) == 3)
        predicted = [one.get("predicted_tokens", 0) for one in records(server)]

    assert [tokens >= 256 for tokens in predicted] == [False, True, False]


def test_the_adapters_are_listed(config):
    with gateway("--config", config, "--api-key", KEY) as server:
        listed = json.loads(server.get("/lora-adapters", KEY))

    assert [(one["id"], one["path"], one["scale"]) for one in listed] == [
        (0, "adapter-0.gguf", 1),
        (1, "adapter-1.gguf", 0.5),
    ]
