"""The gateway starts llama-servers itself, and saves their slots before they go."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.local_models import states, table, take_turns_across_swaps
from tests.support.servers import LOGPROBS, chat, eventually, gateway, http, post, text, user
from tests.support.teams import EXACT, TOLERANCE, Chat, keys_toml

HI = [user("Hi")]


@pytest.fixture
def command(program, models):
    return lambda *flags: " ".join(map(str, [program, "-m", models["full"], "-t", 1, *flags]))


def test_three_commands_take_turns_and_keep_their_conversations(command, config):
    flags = {"plain": ("-c", 4096), "slots": ("-c", 4096, "-np", 1), "swap": ("--port", "${PORT}")}
    tables = "".join(table(name, command=command(*EXACT, *own)) for name, own in flags.items())
    with gateway(*config(f"models_max = 1\n{tables}{keys_toml('red', 'blue')}")) as server:
        chats = take_turns_across_swaps(server, list(flags), ["red", "blue"])
        server.stop()
        server.start()
        for name, one in zip(flags, chats[::2], strict=True):
            messages = [*one.history, user("And then?")]
            warm, cold = (
                chat(server, messages, t, model=name, **LOGPROBS) for t in ("red", "blue")
            )
            assert warm.cached > 1200 and cold.cached < 10
            assert warm.top_logprobs == pytest.approx(cold.top_logprobs, abs=TOLERANCE)


def test_conversations_that_overfill_a_default_servers_pool_all_stay_cached(command, config):
    """Each may use the whole context, as it could before the gateway ran the command."""
    with gateway(*config(table("one", command=command("-c", 1024)))) as server:
        chats = [Chat(number) for number in range(3)]
        for length in (700, 10, 10):
            replies = [one.take_turn(server, length) for one in chats]
        assert all(r.computed <= one.ideal for r, one in zip(replies, chats, strict=True))


@pytest.mark.parametrize(
    ("build", "prompt", "reply"), [("packaged", 900, 8), ("matching", 10, 1200)]
)
def test_requests_that_overfill_its_pool_together_take_turns(command, config, prompt, reply):
    def ask(number):
        opening = [user(f"Hi {number}"), {"role": "assistant", "content": "Yes"}]
        return chat(server, [*opening, user(text(number, prompt))], max_tokens=reply).text

    with (
        gateway(*config(table("one", command=command("-c", 2304)))) as server,
        ThreadPoolExecutor(3) as threads,
    ):
        assert [*map(len, threads.map(ask, range(3)))] == [reply] * 3


def test_a_command_is_private_restarted_and_ended_with_its_gateway(command, config, tmp_path):
    tables = table("good", command=command("-c", 512)) + table("bad", command=command("--no-such"))
    with gateway(*config(tables), "--cache-dir", tmp_path) as server:

        def its_process():
            assert chat(server, HI, model="good").text
            return server.children[0].children()[0]

        words = its_process().cmdline()
        direct = f"http://127.0.0.1:{words[words.index('--port') + 1]}/completion"
        assert http.post(direct, json={"prompt": "Hi"}).status_code == 401
        assert (tmp_path / words[-1]).stat().st_mode & 0o777 == 0o700

        refusal = post(server, "/completion", {"model": "bad", "prompt": "Hi"})
        assert refusal.status_code == 503 and "--no-such" in refusal.text
        assert states(server) == {"good": "ready", "bad": "failed"}

        its_process().kill()
        second = its_process()
        assert server.metric("warmslot_worker_restarts_total") == 1
        server.kill()
        eventually(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)
