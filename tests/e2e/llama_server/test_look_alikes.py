"""Servers that only look alike exchange no KV, and neither do a server's adapters."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from gateway.backends import endpoint
from gateway.backends.llama_server import examination
from tests.support import tiny_models
from tests.support.in_process import gateway_in_process
from tests.support.servers import (
    LOGPROBS,
    chat,
    eventually,
    gateway,
    http,
    llama_server,
    post,
    run,
    system,
    talking,
    text,
    through,
    user,
)
from tests.support.teams import EXACT, TOLERANCE, Chat, cold

PREAMBLE = text("preamble", 300)
STRONG = {"lora": [{"id": 0, "scale": 3}]}


@pytest.fixture
def start(start):
    return lambda model, *flags: start(model, *EXACT, *flags)


@pytest.fixture
def model(models, tmp_path):
    return shutil.copy(models["full"], tmp_path / "model.gguf")


@pytest.fixture
def adapter(tmp_path):
    tiny_models.write_adapter(path := tmp_path / "adapter.gguf")
    return path


@pytest.fixture
def seldom_polled(monkeypatch):
    """A gateway that can notice nothing but by asking just before it acts."""
    monkeypatch.setattr(endpoint, "POLL_SECONDS", 3600)
    return lambda upstream: gateway_in_process(upstream=[upstream.url])


def replace_weights(model):
    tiny_models.write("full", other := model.with_suffix(".new"), seed=1)
    other.replace(model)


def restart(*upstreams):
    for upstream in upstreams:
        upstream.kill()
        upstream.start()


def fill_files(server, name=""):
    chats = [Chat(f"{name} {number}", PREAMBLE) for number in range(6)]
    for one in chats:
        one.take_turn(server, 40)
    return chats


def assert_cold_answers(server, chats, *upstreams):
    """Both old conversations and new ones. Returns the servers that answered."""
    by_name = {f"127.0.0.1:{upstream.port}": upstream for upstream in upstreams}
    chats = [*chats[:3], *(Chat(f"new {number}", PREAMBLE) for number in range(3))]
    replies = [one.take_turn(server, 40, **LOGPROBS) for one in chats]
    for one, reply in zip(chats, replies, strict=True):
        expected = cold(by_name[reply.backend], one.history[:-1])
        assert reply.top_logprobs == pytest.approx(expected, abs=TOLERANCE)
    assert all(reply.cached > 300 for reply in replies[-1:])  # and the cache is back at work


def test_new_weights_under_the_same_path_get_no_old_files(start, model, folder, tmp_path):
    flags = ("-np", 4, "--slot-save-path", folder)
    with start(model, *flags) as first, start(model, *flags) as second:
        flags = (*through(first, second), "--cache-dir", tmp_path)
        with gateway(*flags) as server:
            chats = fill_files(server)
            replace_weights(model)
            for upstream in (first, second):
                restart(upstream)
                assert_cold_answers(server, chats, first, second)
        with gateway(*flags) as server:
            assert_cold_answers(server, chats[3:], first, second)


def test_a_file_that_is_overwritten_in_place_puts_every_server_in_doubt(start, model, folder):
    """A server maps its weights from the file, so it changes with it, without a restart."""
    flags, original = ("-np", 2, "--slot-save-path", folder), model.read_bytes()
    with (
        start(model, *flags) as first,
        start(model, *flags) as second,
        gateway(*through(first, second)) as server,
    ):
        chats = fill_files(server)
        tiny_models.write("full", model, seed=1)
        fill_files(server, "saved with the new weights")
        undisturbed = second.get("/slots")
        restart(first)
        eventually(lambda: second.get("/slots") != undisturbed)  # its canary is measured again
        assert_cold_answers(server, chats, first, second)
        model.write_bytes(original)
        restart(first, second)
        assert_cold_answers(server, [Chat("saved with the new weights 0", PREAMBLE)], first, second)


@pytest.mark.parametrize("difference", ["none", "rope", "adapter", "control vector", "kv type"])
def test_only_servers_that_compute_the_same_exchange_files(
    start, model, folder, adapter, tmp_path, difference
):
    tiny_models.write_control_vector(vector := tmp_path / "vector.gguf")
    odd = {
        "none": ("-c", 4096, "-ub", 128, "--threads", 2),
        "rope": ("--rope-freq-base", 10_500),
        "adapter": ("--lora", adapter),
        "control vector": ("--control-vector", vector),
        "kv type": ("-ctk", "f32"),
    }[difference]
    flags, messages = ("-np", 2, "--slot-save-path", folder), [system(PREAMBLE), user("Hello")]
    with start(model, *flags) as plain, start(model, *flags, *odd) as other:
        report = run("doctor", *through(plain, other)).stdout
        with gateway(*through(plain, other)) as server:
            # This primes the preamble on each in turn, or restores the first one's file.
            _, second = post(server, "/warm", {"messages": messages[:1]}).json()["warmed"]
            plain.kill()
            reply = chat(server, messages, **LOGPROBS)
        assert reply.top_logprobs == pytest.approx(cold(other, messages), abs=TOLERANCE)
    is_alike = difference == "none"
    assert (second["cached"] > 300) == is_alike != ("compute different values" in report)


def test_a_restart_with_another_window_gets_no_old_files(start, models, folder):
    with (
        start(models["window"], "-np", 2, "--swa-full", "--slot-save-path", folder) as upstream,
        gateway(*through(upstream)) as server,
    ):
        chats = fill_files(server)
        upstream.command += ["--override-kv", "gemma3.attention.sliding_window=int:24"]
        restart(upstream)
        assert_cold_answers(server, chats, upstream)


def test_a_request_that_waits_for_a_server_is_served_by_whatever_comes_back(models, folder):
    with (
        llama_server(models["full"], "-np", 2, "--slot-save-path", folder) as upstream,
        gateway(*through(upstream)) as server,
        ThreadPoolExecutor(1) as thread,
    ):
        upstream.kill()
        waiting = thread.submit(chat, server, [system(PREAMBLE), user("Hello")])
        eventually(lambda: server.metric("warmslot_queued_requests") == 1)
        upstream.command += ["--chat-template", "llama3"]
        upstream.start()
        assert waiting.result().text


@pytest.mark.parametrize("marker", ["", "<__media__>"])
def test_a_restart_between_two_polls_is_noticed_before_the_next_restore(
    start, model, folder, seldom_polled, monkeypatch, marker
):
    monkeypatch.setenv("LLAMA_MEDIA_MARKER", marker)  # which takes away the process's boot id
    with (
        start(model, "-np", 2, "--slot-save-path", folder) as upstream,
        seldom_polled(upstream) as server,
    ):
        chats = fill_files(server)
        replace_weights(model)
        restart(upstream)
        assert_cold_answers(server, chats, upstream)


def test_weights_that_change_while_a_server_sleeps_are_noticed(start, model, folder, seldom_polled):
    with (
        start(model, "-np", 2, "--slot-save-path", folder, "--sleep-idle-seconds", 1) as upstream,
        seldom_polled(upstream) as server,
    ):
        chats = fill_files(server)
        eventually(lambda: http.get(upstream.url + "/props").json()["is_sleeping"])
        replace_weights(model)
        assert_cold_answers(server, chats, upstream)


@pytest.mark.parametrize("flags", ["", "-np 2 --slot-save-path {}"])
def test_default_adapters_that_change_while_a_server_runs_are_noticed(
    start, model, folder, adapter, seldom_polled, flags
):
    messages = [system(PREAMBLE), user("Hello")]
    with (
        start(model, "--lora", adapter, *flags.format(folder).split()) as upstream,
        seldom_polled(upstream) as server,
    ):
        fill_files(server)
        before = chat(server, messages, **LOGPROBS).top_logprobs
        post(upstream, "/lora-adapters", [{"id": 0, "scale": 3}]).raise_for_status()
        after = chat(server, messages, **LOGPROBS).top_logprobs
        assert after == pytest.approx(cold(upstream, messages), abs=TOLERANCE)
    assert after != pytest.approx(before, abs=0.05)


@pytest.mark.parametrize("flags", ["", "-np 2", "-np 2 --slot-save-path {}"])
def test_an_adapters_tokens_are_never_reused_without_it(
    start, build, model, folder, adapter, tmp_path, flags
):
    prompts = [[system(PREAMBLE), user(text(number, 50))] for number in range(3)]
    asked = [(p, f) for f in (STRONG, {}, STRONG, {}) for p in prompts]
    asked += [(prompts[0], fields) for fields in (STRONG, {}, {})]
    with start(model, "--lora", adapter, *flags.format(folder).split()) as upstream:
        replies = []
        for part in (asked[:3], asked[3:]):  # the second gateway knows nothing of the first
            with gateway(*through(upstream)) as server:
                replies += [chat(server, prompt, **LOGPROBS, **fields) for prompt, fields in part]
        for (prompt, fields), reply in zip(asked, replies, strict=True):
            expected = cold(upstream, prompt, **fields)
            assert reply.top_logprobs == pytest.approx(expected, abs=TOLERANCE)
    assert replies[-1].computed == 1
    if build == "matching" and not flags:  # which keeps them apart itself, and so loses no hit
        assert replies[-2].cached > 300


def test_a_server_whose_adapters_nobody_chooses_keeps_its_own_cache(start, model, adapter):
    with start(model, "--lora", adapter) as upstream, gateway(*through(upstream)) as server:
        chats = [Chat(number) for number in range(6)]
        for _ in range(2):
            replies = [one.take_turn(server, 300) for one in chats]
    assert all(reply.computed <= one.ideal for one, reply in zip(chats, replies, strict=True))


def test_a_busy_server_keeps_its_files_to_itself_until_it_can_be_examined(
    model, folder, monkeypatch
):
    monkeypatch.setattr(examination, "WAIT_FOR_QUIET_SECONDS", 0.2)
    monkeypatch.setattr(examination, "FIRST_PAUSE_SECONDS", 0.2)
    flags = ("-np", 4, "-c", 131072, "--slot-save-path", folder)
    with (
        llama_server(model, *flags) as quiet,
        llama_server(model, *flags) as busy,
        ExitStack() as stack,
    ):

        def is_shared(seed):
            warmed = post(server, "/warm", {"messages": [system(text(seed, 300))]}).json()["warmed"]
            return len(warmed) == 2 and warmed[1]["cached"] > 300

        with talking(busy, id_slot=3):
            server = stack.enter_context(gateway_in_process(upstream=[quiet.url, busy.url]))
            assert not is_shared(0)
        seeds = iter(range(1, 1000))
        eventually(lambda: is_shared(next(seeds)))
