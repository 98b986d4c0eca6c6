"""What one llama-server's slot files hold, and how much room they take."""

from contextlib import contextmanager

import pytest

from tests.support import tiny_models
from tests.support.servers import (
    LOGPROBS,
    chat,
    gateway,
    llama_server,
    text,
    user,
)

MIB = 2**20


@pytest.fixture
def serving(models, folder, config):
    @contextmanager
    def serve(*flags, budget=64):
        with llama_server(models["full"], "--slot-save-path", folder, *flags) as upstream:
            settings = config(f'[[upstream]]\nurl = "{upstream.url}"\nslot_files = "{budget}MiB"')
            with gateway(*settings) as server:
                yield server

    return serve


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_slot_files_stay_within_their_budget(serving, folder):
    with serving("-np", 2, budget=4) as server:
        for seed in range(60):
            chat(server, [user(text(seed, 100 + 10 * seed))])
        assert chat(server, [user(text(57, 670))]).computed == 1
    assert MIB < size_of(folder) <= 4 * MIB


def test_a_request_that_is_sent_again_and_again_pushes_no_other_file_out(serving):
    with serving("-np", 1) as server:
        chat(server, kept := [user(text("kept", 300))])
        for number in range(70):
            chat(server, [user(text(number % 2, 70))], max_tokens=2)
        assert chat(server, kept).computed == 1


def test_a_long_conversation_that_is_edited_stays_warm_and_within_the_budget(serving, folder):
    with serving("-np", 1, budget=4) as server:
        for seed in range(30):
            chat(server, [user(text(seed, 100))])
        opening = user(text("long", 1500))
        history = [opening, chat(server, [opening]).message]
        assert all(chat(server, [*history, user(text(n, 40))]).computed < 70 for n in range(10))
    assert size_of(folder) <= 4 * MIB


def test_busy_conversations_do_not_push_a_quiet_one_out_of_the_files(serving, folder):
    with serving("-np", 1, budget=8) as server:
        quiet, *busy = [[user(text(seed, 600))] for seed in range(3)]
        chat(server, quiet)
        for history in busy * 20:
            history += [chat(server, history).message, user("More")]
        assert chat(server, quiet).computed == 1
    assert len([*folder.iterdir()]) <= 6


def test_tokens_are_reused_only_with_the_adapter_that_computed_them(serving, tmp_path):
    tiny_models.write_adapter(adapter := tmp_path / "adapter.gguf")
    messages, strong = [user(text(1, 200))], {"lora": [{"id": 0, "scale": 3}]}
    with serving("-np", 1, "-fa", "off", "--lora", adapter) as server:
        replies = [
            chat(server, messages, **LOGPROBS, **fields)
            for fields in (strong, strong, {}, strong, {}, {"cache_prompt": False})
        ]

    assert [reply.computed == 1 for reply in replies] == [False, True, False, False, True, False]
    adapted, cold = replies[0].top_logprobs, replies[-1].top_logprobs
    assert adapted != pytest.approx(cold, abs=0.05)
    for reply, expected in zip(replies, [adapted, adapted, cold, adapted, cold, cold], strict=True):
        assert reply.top_logprobs == pytest.approx(expected, abs=0.005)
