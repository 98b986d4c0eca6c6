"""Restarts, thinking models, trimming and warming."""

import json
import time

import psutil
import pytest

from bench import servers
from tests.support.servers import (
    chat,
    eventually,
    gateway,
    llama_server,
    post,
    run,
    system,
    text,
    user,
)

# Like Qwen3, it leaves thinking out of every reply before the last user message.
FORGETFUL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_conversation_survives_a_restart(models, kind, ending):
    history = [system(text(1, 900)), user("Hello")]
    with gateway("--model", models[kind]) as server:
        history += [chat(server, history, max_tokens=50).message, user("More")]
        if ending == "kill":
            saved = lambda: server.metric("warmslot_tier_bytes", tier="disk")  # noqa: E731
            eventually(lambda: settled(saved))
            for process in [*server.children, psutil.Process(server.process.pid)]:
                process.kill()
        server.stop()
        server.start()
        reply = chat(server, history)

    assert reply.cached >= 0.95 * reply.prompt
    assert reply.body["timings"]["warmslot"]["reused"] == {"disk": reply.cached}


def settled(measure):
    before = measure()
    time.sleep(0.6)
    return measure() == before > 0


def test_what_one_worker_computed_is_a_restore_for_another(models, tmp_path):
    flags, messages = ("--model", models["full"], "--cache-dir", tmp_path), [user(text(2, 600))]
    with gateway(*flags) as first, gateway(*flags) as second:
        chat(first, messages)
        eventually(lambda: settled(lambda: first.metric("warmslot_tier_bytes", tier="disk")))
        assert chat(second, messages).computed == 1

        assert "627 tokens" in run("cache", "stats", "--cache-dir", tmp_path).stdout
        assert run("cache", "clear", "--cache-dir", tmp_path).returncode == 0
        assert "0 tokens" in run("cache", "stats", "--cache-dir", tmp_path).stdout
        assert not list(tmp_path.rglob("*.kv"))
        assert chat(second, messages).computed == 1


def test_the_history_without_its_thinking_is_computed_while_idle(models, kind, tmp_path):
    (template := tmp_path / "forgetful.jinja").write_text(FORGETFUL_TEMPLATE)
    thought_and_answer = 'root ::= "<think>" [a-z]{400} "</think>" [a-z]{485}'
    with gateway("--model", models[kind], "--chat-template-file", template) as server:
        history = [system(text(3, 300)), user("Think hard")]
        reply = chat(server, history, grammar=thought_and_answer, max_tokens=999, ignore_eos=False)
        assert reply.body["usage"]["completion_tokens"] >= 900
        eventually(lambda: server.metric("warmslot_precomputed_tokens_total") > 485)
        answer = {"role": "assistant", "content": reply.text}

        assert chat(server, [*history, answer, user(text(4, 50))]).computed <= 50 + 64


@pytest.fixture(params=["engine", "upstream"])
def small_context(request, models):
    if request.param == "engine":
        with gateway("--model", models["full"], "--ctx", 2048, "--overflow", "trim") as server:
            yield server
    else:
        with (
            llama_server(models["full"], "-c", 2048, "-np", 1) as upstream,
            gateway("--upstream", upstream.url, "--overflow", "trim") as server,
        ):
            yield server


def test_forty_trimmed_turns_keep_the_system_prompt_and_stay_cached(small_context):
    history, trimmed = [system(text(5, 300))], []
    for turn in range(40):
        history.append(user(text(turn, 100)))
        reply = chat(small_context, history, max_tokens=24)
        if dropped := reply.body.get("dropped_messages"):
            kept = [history[0], *history[1 + dropped :]]
            counted = post(small_context, "/chat/completions/input_tokens", {"messages": kept})
            assert reply.prompt == counted.json()["input_tokens"]
            assert reply.cached >= 300 and kept[1]["role"] == "user"
            assert reply.headers["X-Warmslot-Dropped-Messages"] == str(dropped)
            trimmed.append(reply)
        history.append(reply.message)

    assert len(trimmed) > 25
    assert sum(r.cached for r in trimmed) >= 0.75 * sum(r.prompt for r in trimmed)


def test_trimming_never_cuts_into_the_newest_turn(small_context):
    body = {"messages": [user("Hi"), {"role": "assistant", "content": "Yes"}, user("a" * 3000)]}
    error = post(small_context, "/v1/chat/completions", body).json()["error"]
    assert error["code"] == "context_length_exceeded"


def test_native_prompts_are_cut_after_n_keep(small_context):
    body = {"prompt": text(6, 5000), "n_keep": 200, "n_predict": 2}
    reply = post(small_context, "/completion", body).json()
    assert reply["truncated"] and body["prompt"][:200] in reply["prompt"]


def test_warm_files_are_cached_from_the_start_and_on_command(models, kind, tmp_path, config):
    (tmp_path / "listed.txt").write_text(text(7, 500).strip() + "\r\n")
    (later := tmp_path / "later.json").write_text(json.dumps([system(text(8, 500))]))
    with gateway("--model", models[kind], *config('warm = ["listed.txt"]')) as server:
        assert "worker-0" in run("warm", later, "--url", server.url).stdout
        for prompt in (text(7, 500).strip(), text(8, 500)):
            assert chat(server, [system(prompt), user("Hi")]).cached >= 500


MOVABLE_DATE = """
import datetime, pathlib, sys

class Moved(datetime.datetime):
    @classmethod
    def now(cls):
        return cls.fromisoformat(pathlib.Path({date!r}).read_text())

if "engine" in sys.orig_argv:
    from engine.chat import renderer
    from engine.models.templates import sandbox
    sandbox.datetime, turn = Moved, renderer.Renderer.turn
    renderer.Renderer.turn = lambda self, body, scope, max_age=0: turn(self, body, scope, 0)
elif not any(word.startswith("engine") for word in sys.orig_argv):
    import gateway.http.warming as warming
    warming.CHECK_SECONDS = warming.RENDER_SECONDS = 0.1
"""


def test_warmed_prompts_follow_the_date_and_let_their_old_slots_go(models, tmp_path, config):
    (date := tmp_path / "date").write_text("2030-01-01")
    dated = "{{ strftime_now('%d %b %Y') }}" + FORGETFUL_TEMPLATE
    (template := tmp_path / "dated.jinja").write_text(dated)
    (tmp_path / "listed.txt").write_text(text(7, 300).strip())
    flags = ("--chat-template-file", template, "--slots", 8, "--cache-ram", 0, "--cache-disk", 0)
    with (
        servers.patched(MOVABLE_DATE.format(date=str(date))),
        gateway("--model", models["full"], *flags, *config('warm = ["listed.txt"]')) as server,
    ):
        assert post(server, "/warm", {"messages": [system(text(8, 300))]}).status_code == 200
        before = server.metric("warmslot_tier_bytes", tier="pool")
        (tmp_path / "next").write_text("2030-02-22")
        (tmp_path / "next").replace(date)
        eventually(lambda: server.metric("warmslot_tier_bytes", tier="pool") > 1.9 * before)
        for number in range(6):  # four take the empty slots, and two those that were let go
            chat(server, [user(text(number, 10))], max_tokens=1)

        assert server.metric("warmslot_tier_bytes", tier="pool") < 1.5 * before
        for prompt in (text(7, 300).strip(), text(8, 300)):
            assert chat(server, [system(prompt), user("Hi")]).cached >= 300
