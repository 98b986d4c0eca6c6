"""What was saved stays useful when the gateway restarts, and when a router swaps its models."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from bench import servers as raw
from gateway.state import on_disk
from tests.support.servers import (
    LOGPROBS,
    chat,
    computed,
    eventually,
    gateway,
    llama_server,
    post,
    records,
    run,
    talking,
    text,
    through,
    user,
)
from tests.support.teams import EXACT, TOLERANCE, Chat, cold, keys_toml

PREAMBLE = text("preamble", 300)


def conversations(*keys, **fields):
    return [Chat(number, PREAMBLE, keys[number % len(keys)], **fields) for number in range(6)]


def take_turns(server, chats, turns=1):
    """The tokens computed in the last round, over its ideal."""
    for _ in range(turns):
        cost = sum(one.take_turn(server).computed for one in chats)
    return cost / sum(one.ideal for one in chats)


@pytest.mark.parametrize(
    ("build", "ending", "teams"),
    [
        ("packaged", "stop", ()),
        ("packaged", "kill", ("red", "blue")),
        ("matching", "kill", ()),
        ("matching", "stop", ("red", "blue")),
    ],
)
def test_a_gateway_without_redis_remembers_its_slots_and_files(
    start, models, folder, config, tmp_path, ending, teams
):
    chats = conversations(*teams or [None])
    with start(models["full"], *EXACT, "-np", 2, "--slot-save-path", folder) as upstream:
        settings = config(keys_toml(*teams) if teams else "")
        flags = (*through(upstream), *settings, "--cache-dir", tmp_path)
        with gateway(*flags) as server:
            take_turns(server, chats, 3)
            eventually(lambda: len(records(server)) == 18)
            getattr(server, ending)()
        before = computed(upstream)
        with gateway(*flags) as server:
            take_turns(server, chats)
            assert computed(upstream) - before <= 1.5 * sum(one.ideal for one in chats)
            reply = chats[0].take_turn(server, **LOGPROBS)
        expected = cold(upstream, chats[0].history[:-1])
    assert reply.top_logprobs == pytest.approx(expected, abs=TOLERANCE)
    assert PREAMBLE[:20] not in str(on_disk.read_records(tmp_path))


@pytest.mark.parametrize(("lost", "cause"), [("files", "evicted"), ("ledger", "first_seen")])
def test_a_turn_that_a_restart_has_lost_is_not_called_new_text(
    models, folder, tmp_path, lost, cause
):
    chats = conversations(None)
    with llama_server(models["full"], "-np", 1, "--slot-save-path", folder) as upstream:
        flags = (*through(upstream), "--cache-dir", tmp_path)
        with gateway(*flags) as server:
            take_turns(server, chats, 3)
        for file in folder.iterdir() if lost == "files" else [tmp_path / on_disk.FILE]:
            file.write_bytes(b"damaged" * 1000)
        with gateway(*flags) as server:
            take_turns(server, chats[:3])
            eventually(lambda: len(records(server)) == 3)
            assert [record["cause"] for record in records(server)] == [cause] * 3
        with gateway(*flags) as server:
            assert take_turns(server, chats[:3]) <= 1


def test_a_cache_folder_that_cannot_be_written_costs_only_a_warning(models, tmp_path):
    (tmp_path / "file").touch()
    with (
        llama_server(models["full"]) as upstream,
        gateway(*through(upstream), "--cache-dir", tmp_path / "file" / "cache") as server,
    ):
        assert chat(server, [user("Hi")]).text
        assert server.output.count("a restart will forget it") == 1


@pytest.fixture
def start_router(program, models, folder, tmp_path):
    """It has room for one of `full` and `other`."""
    (shelf := tmp_path / "models").mkdir()
    for name in ("full", "other"):
        shutil.copy(models["full"], shelf / f"{name}.gguf")

    def start():
        port = raw.free_port()
        flags = ["--models-max", 1, "-np", 2, "-t", 1, "--slot-save-path", folder, "--port", port]
        return raw.Server([program, "--models-dir", shelf, *flags], port, raw.is_healthy)

    return start


@pytest.fixture
def router(start_router):
    with start_router() as server:
        yield server


@contextmanager
def steady_load(server, key=None):
    """Somebody is always asking the model `full` something short."""
    is_over = threading.Event()

    def keep_asking():
        while not is_over.is_set():
            chat(server, [user("Hi")], key, model="full", max_tokens=50)

    with ThreadPoolExecutor(3) as threads:
        askers = [threads.submit(keep_asking) for _ in range(3)]
        try:
            yield
        finally:
            is_over.set()
        for asker in askers:
            asker.result()


@pytest.mark.parametrize("teams", [(), ("red", "blue")])
def test_conversations_come_back_cached_after_a_swap_under_load(router, config, teams):
    chats, key = conversations(*teams or [None], model="full"), teams[0] if teams else None
    settings = config(keys_toml(*teams) if teams else "")
    with gateway(*through(router), *settings) as server, steady_load(server, key):
        assert take_turns(server, chats, 3) <= 1.15  # so files are written from a cold start
        chat(server, [user("Hi")], key, model="other")
        assert take_turns(server, chats) <= 1.5
        post(router, "/models/unload", {"model": "full"}).raise_for_status()
        assert take_turns(server, chats) <= 1.5


def test_conversations_that_never_left_their_slots_outlive_a_swap(router):
    chats = conversations(None, model="full")[:2]
    with gateway(*through(router)) as server:
        take_turns(server, chats, 4)
        post(router, "/completion", {"model": "other", "prompt": "Hi", "n_predict": 1})
        assert take_turns(server, chats) <= 1.5


def test_a_swap_cuts_no_stream_and_starves_nobody(router):
    with gateway(*through(router)) as server, ThreadPoolExecutor(6) as threads:
        with talking(server, model="full", max_tokens=1500) as (_, lines):
            names = ["other", "full"] * 3
            waiting = [threads.submit(chat, server, [user("Hi")], model=name) for name in names]
            assert [line for line in lines if line][-1] == "data: [DONE]"
        assert [one.result().body["model"] for one in waiting] == names


@pytest.mark.parametrize("build", ["matching"])  # the older router itself often hangs on this
def test_a_model_that_no_router_can_load_is_an_error(start_router, tmp_path):
    with start_router() as a, start_router() as b, gateway(*through(a, b)) as server:
        (tmp_path / "models" / "other.gguf").write_bytes(b"damaged")
        refusal = post(server, "/completion", {"model": "other", "prompt": "Hi"})
        assert refusal.status_code == 500 and "failed to load" in refusal.text
        assert chat(server, [user("Hi")], model="full").text


def test_the_doctor_loads_no_model_and_says_so(router):
    report = run("doctor", *through(router)).stdout
    assert report.count("not loaded") == 2 and "tokenizer" not in report
    assert {m["status"]["value"] for m in json.loads(router.get("/models"))["data"]} == {"unloaded"}
