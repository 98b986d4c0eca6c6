"""A conversation in an idle slot moves from a busy llama-server to another, by way of a file."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from redis import Redis

from tests.support.servers import (
    LOGPROBS,
    chat,
    computed,
    eventually,
    gateway,
    http,
    llama_server,
    records,
    system,
    talking,
    text,
    through,
    user,
)

NEW_TURN_TOKENS = 130


@contextmanager
def two_servers(model, *folders):
    with ExitStack() as stack:
        # Flash attention sums in half precision, which alone moves a log-probability by 0.01.
        flags = ("-np", 4, "-c", 131072, "-fa", "off", "--slot-save-path")
        servers = [stack.enter_context(llama_server(model, *flags, folder)) for folder in folders]
        yield {f"127.0.0.1:{server.port}": server for server in servers}


def begin(server):
    """Where a conversation began, and its next turn."""
    chat(server, [user("This shows the gateway that replies are slow.")], max_tokens=1000)
    opening = user(text(1, 900))
    reply = chat(server, [opening])
    return reply.backend, [opening, reply.message, user(text(2, 100))]


@contextmanager
def only_busy(server, backend):
    """New conversations go to the less busy server, so of two, one is where it is wanted."""
    with ExitStack() as wanted:
        served = len(records(server))
        with ExitStack() as unwanted:
            for number in range(2):
                with ExitStack() as stream:
                    reply, _ = stream.enter_context(talking(server, messages=[user(str(number))]))
                    is_wanted = reply.headers["X-Warmslot-Backend"] == backend
                    (wanted if is_wanted else unwanted).push(stream.pop_all())
        eventually(lambda: len(records(server)) > served)
        yield


@pytest.mark.parametrize("kind", ["full", "window", "hybrid"])
def test_a_move_computes_only_the_new_turn_and_gives_the_cold_answer(models, kind, tmp_path):
    with (
        two_servers(models[kind], tmp_path, tmp_path) as pair,
        gateway(*through(*pair.values())) as server,
    ):
        home, messages = begin(server)
        [other] = pair.keys() - {home}
        with only_busy(server, home):
            before = computed(pair[other])
            moved = chat(server, messages, **LOGPROBS)
            assert moved.backend == other
            assert computed(pair[other]) - before == moved.computed < NEW_TURN_TOKENS
        cold = chat(server, messages, cache_prompt=False, **LOGPROBS)

    assert cold.cached == 0
    assert moved.top_logprobs == pytest.approx(cold.top_logprobs, abs=0.005)


def test_a_conversation_stays_while_its_server_is_no_busier(models, tmp_path):
    with (
        two_servers(models["full"], tmp_path, tmp_path) as pair,
        gateway(*through(*pair.values())) as server,
    ):
        home, messages = begin(server)
        files = {*tmp_path.iterdir()}
        assert chat(server, messages).backend == home
        assert {*tmp_path.iterdir()} == files


def test_a_move_between_separate_folders_is_called_off(models, tmp_path_factory):
    with (
        two_servers(models["full"], *map(tmp_path_factory.mktemp, "ab")) as pair,
        gateway(*through(*pair.values())) as server,
    ):
        home, messages = begin(server)
        with only_busy(server, home):
            reply = chat(server, messages)
        assert reply.backend == home and reply.computed < NEW_TURN_TOKENS
        assert any("restore" in upstream.output for upstream in pair.values())


def test_a_conversation_that_cannot_be_saved_stays_warm(models, tmp_path):
    (folder := tmp_path / "slots").mkdir()
    with (
        two_servers(models["full"], folder, folder) as pair,
        gateway(*through(*pair.values())) as server,
    ):
        home, messages = begin(server)
        with only_busy(server, home):
            folder.rename(tmp_path / "gone")
            reply = chat(server, messages)
        assert reply.backend == home and reply.computed < NEW_TURN_TOKENS
        assert "failed to open" in pair[home].output


def test_a_few_shared_tokens_do_not_move_someone_elses_conversation(models, tmp_path):
    shared = system(text(1, 100))
    with (
        two_servers(models["full"], tmp_path, tmp_path) as pair,
        gateway(*through(*pair.values())) as server,
    ):
        begin(server)
        home = chat(server, [shared, user(text(2, 2000))]).backend
        with only_busy(server, home):
            chat(server, [shared, user("Hello")])
    assert max((file.stat().st_size for file in tmp_path.iterdir()), default=0) < 2**20


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_a_move_outlives_its_client_and_its_lender(models, tmp_path, fate):
    with (
        two_servers(models["full"], tmp_path, tmp_path) as pair,
        gateway(*through(*pair.values())) as server,
        ThreadPoolExecutor(1) as thread,
    ):
        home, messages = begin(server)
        with only_busy(server, home):
            pair[home].process.send_signal(signal.SIGSTOP)
            with pytest.raises(httpx.ReadTimeout):
                http.post(
                    server.url + "/v1/chat/completions", json={"messages": messages}, timeout=0.5
                )
            retry = thread.submit(chat, server, messages)
            eventually(lambda: server.metric("warmslot_queued_requests") == 1)
            pair[home].process.send_signal(fate)
            assert (retry.result().computed < NEW_TURN_TOKENS) == (fate == signal.SIGCONT)


def test_nobody_waits_for_a_conversation_that_runs_at_another_replica(models, tmp_path, redis):
    messages = [user(text(1, 900))]
    with two_servers(models["full"], tmp_path, tmp_path) as pair:
        flags = (*through(*pair.values()), "--redis", redis.url)
        with (
            gateway(*flags) as server,
            gateway(*flags) as replica,
            talking(server, messages=messages),
        ):
            assert chat(replica, messages).text
            assert not records(server)  # so it is still talking


def test_both_slots_of_a_move_are_leased_in_one_round_trip(models, tmp_path, redis):
    with two_servers(models["full"], tmp_path, tmp_path) as pair:
        flags = (*through(*pair.values()), "--redis", redis.url)
        with gateway(*flags) as server, gateway(*flags) as replica:
            chat(replica, [user("Replies are slow here too.")], max_tokens=1000)
            home, messages = begin(server)
            store = Redis(port=redis.port)
            with only_busy(server, home), store.monitor() as monitor:
                moved = chat(replica, messages)
                store.echo("end")
                commands = [*iter(lambda: monitor.next_command()["command"], "ECHO end")]

    assert moved.backend != home and moved.computed < NEW_TURN_TOKENS
    assert [line.count('["lease"') for line in commands if '["lease"' in line] == [2]
