"""Models are loaded as they are asked for, and come back with their conversations cached."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bench.servers import patched, warmslot
from engine.protocol import machine
from gateway.backends.local import manager, residency
from gateway.http import responder
from tests.support import tiny_bert
from tests.support.in_process import gateway_in_process
from tests.support.local_models import states, table, take_turns_across_swaps
from tests.support.servers import (
    LOGPROBS,
    chat,
    eventually,
    gateway,
    http,
    post,
    run,
    stream,
    system,
    talking,
    user,
)
from tests.support.teams import TOLERANCE, keys_toml

HI = [user("Hi")]


def test_three_models_take_turns_and_keep_their_conversations(models, config):
    tables = "".join(table(kind, source=path) for kind, path in models.items())
    with gateway(*config(f"models_max = 1\n{tables}{keys_toml('red', 'blue')}")) as server:
        chats = take_turns_across_swaps(server, list(models), ["red", "blue"])
        name = next(name for name, state in states(server, "red").items() if state != "ready")
        messages = [*chats[2 * list(models).index(name)].history, user("And then?")]
        warm, other = (chat(server, messages, t, model=name, **LOGPROBS) for t in ("red", "blue"))
    assert warm.cached > 1200 and other.cached < 10
    assert warm.top_logprobs == pytest.approx(other.top_logprobs, abs=TOLERANCE)


def test_models_are_listed_unloaded_and_each_has_its_own_settings_and_fate(
    models, config, tmp_path
):
    (broken := tmp_path / "broken.gguf").write_bytes(models["full"].read_bytes()[:-999])
    tables = (
        table("pinned", source=models["full"], pin=True),
        table("brief", source=models["window"], ctx=512, alias=["Short"], idle_unload="1s"),
        table("broken", source=broken),
        table("missing", source="missing.gguf", load_on_startup=True),
    )
    with gateway(
        *config('models_max = 2\nctx = "1k"\nidle_unload = 1\n' + "".join(tables))
    ) as server:
        absent = {"brief": "stopped", "Short": "stopped", "broken": "failed", "missing": "failed"}
        for path in ("/props?model=brief", "/slots?model=brief", "/api/tags", "/dashboard/data"):
            server.get(path)
        assert states(server) == {"pinned": "ready"} | absent
        [running] = json.loads(server.get("/api/ps"))["models"]
        assert (running["name"], running["context_length"]) == ("pinned:latest", 1024)

        assert post(server, "/tokenize", {"model": "short", "content": "a"}).json()["tokens"]
        with talking(server, model="brief", max_tokens=400):
            assert json.loads(server.get("/v1/models/brief"))["meta"]["n_ctx"] == 512
        for name, reason in (("broken", "broken.gguf"), ("missing", "not found")):
            refusal = post(server, "/completion", {"model": name, "prompt": "Hi"})
            assert refusal.status_code == 503 and reason in refusal.json()["error"]["message"]
        assert json.loads(server.get("/health"))["status"] == "degraded"

        eventually(lambda: states(server)["brief"] == "stopped")
        assert server.metric("warmslot_model_state", model="broken", state="failed") == 1
        assert server.metric("warmslot_model_loads_total", model="pinned") == 1
        assert len(server.children) == 1 and chat(server, HI, model="pinned").text


def test_a_swap_cuts_no_stream_starves_nobody_and_keeps_waiting_streams_alive(models, monkeypatch):
    monkeypatch.setattr(residency, "SHORTEST_TURN_SECONDS", 0.2)
    monkeypatch.setattr(residency, "TURN_IN_LOADS", 0)
    monkeypatch.setattr(responder, "HEADERS_WAIT_SECONDS", 0.05)
    tables = [{"name": name, "source": str(models["full"])} for name in ("busy", "rare")]
    is_over = threading.Event()

    def keep_asking():
        while not is_over.is_set():
            assert len(chat(server, HI, model="busy", max_tokens=100).text) == 100

    with gateway_in_process(model=tables, models_max=1) as server, ThreadPoolExecutor(4) as threads:
        with talking(server, model="busy", max_tokens=1000) as (_, lines):
            while '"content"' not in next(lines):
                pass
            askers = [threads.submit(keep_asking) for _ in range(3)]
            body = {"model": "rare", "messages": HI, "max_tokens": 2}
            rare = threads.submit(stream, server, "/v1/chat/completions", body)
            rare.add_done_callback(lambda _: is_over.set())
            *_, last, done = filter(None, lines)
        assert done == "data: [DONE]" and '"finish_reason":"length"' in last
        heartbeat, *_, end = (chunk["choices"][0] for chunk in rare.result())
        assert heartbeat["delta"] == {} and end["finish_reason"] == "length"
        for asker in askers:
            asker.result()
        assert http.get(server.url + "/health").json()["status"] == "ok"


def test_a_crash_while_a_model_drains_hangs_nobody(models, monkeypatch):
    monkeypatch.setattr(residency, "SHORTEST_TURN_SECONDS", 0)
    monkeypatch.setattr(residency, "TURN_IN_LOADS", 0)
    tables = [{"name": name, "source": str(models["full"])} for name in "ab"]
    with gateway_in_process(model=tables, models_max=1) as server, ThreadPoolExecutor(2) as threads:
        chat(server, HI, model="a")
        model = server.gateway.fleet.models["a"]
        [worker] = (one for one in psutil.Process().children() if is_worker_of(one, model))
        worker.suspend()
        replies = [threads.submit(chat, server, HI, model="a")]
        eventually(lambda: model.running)
        replies.append(threads.submit(chat, server, HI, model="b"))
        eventually(lambda: model.is_draining)
        worker.kill()
        assert [reply.result().body["model"] for reply in replies] == ["a", "b"]


def is_worker_of(process, model):
    socket = str(model.launcher.supervisors[0].settings.socket)
    is_alive = process.status() != psutil.STATUS_ZOMBIE
    return is_alive and any(one.laddr == socket for one in process.net_connections("unix"))


def test_a_load_that_never_ends_gives_way_and_a_pin_is_tried_again(models, tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "RETRY_SECONDS", (0.1, 0.1))
    tables = [
        {"name": "late", "source": str(late := tmp_path / "late.gguf"), "pin": True},
        {"name": "stuck", "command": ["sh", "-c", "sleep 600"]},
        {"name": "sound", "source": str(models["full"])},
    ]
    with gateway_in_process(model=tables, models_max=2) as server, ThreadPoolExecutor(1) as thread:
        known = server.gateway.fleet.models
        late.symlink_to(models["full"])
        eventually(lambda: known["late"].state == "ready")
        stuck = thread.submit(post, server, "/completion", {"model": "stuck", "prompt": "Hi"})
        eventually(lambda: known["stuck"].grant)
        monkeypatch.setattr(manager, "CONTESTED_LOAD_SECONDS", 0)
        assert chat(server, HI, model="sound").text
        assert "needed its room" in stuck.result().text


def test_a_warm_prompt_is_for_every_model(models, tmp_path):
    (prompt := tmp_path / "prompt.txt").write_text("Be kind." * 40)
    flags = ("--model", models["full"], "--model", models["window"], "--warm", prompt)
    with gateway(*flags) as server:
        for name in ("full", "window"):
            assert chat(server, [system(prompt.read_text()), *HI], model=name).cached > 320


def test_a_request_that_names_no_model_loads_the_one_for_its_task(models, tmp_path):
    tiny_bert.write(tmp_path / "bert.gguf")
    (tmp_path / "chat.gguf").symlink_to(models["full"])
    with gateway("--models-dir", tmp_path, "--models-max", 1) as server:
        assert chat(server, HI).body["model"] == "chat"
        assert post(server, "/v1/embeddings", {"input": "a"}).json()["model"] == "bert"
        assert server.metric("warmslot_model_loads_total") == 2


def test_models_that_do_not_fit_together_take_turns_without_being_told(models, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 250 * 2**20)
    sizes = {"old": "96k", "recent": "96k", "small": "2k", "new": "96k"}
    tables = [{"name": n, "source": str(models["full"]), "ctx": ctx} for n, ctx in sizes.items()]
    with gateway_in_process(model=tables) as server:
        for name in sizes:
            chat(server, HI, model=name)
        listed = http.get(server.url + "/v1/models").json()["data"]
    assert [model["status"]["value"] for model in listed] == ["unloaded", *["loaded"] * 3]


def test_models_divide_the_cores_only_while_both_are_busy(models, tmp_path):
    log = tmp_path / "threads"
    spying = f"""import sys
if sys.orig_argv[-1] == "engine":
    import llama_cpp, engine.protocol.machine as machine
    machine.usable_cores = lambda: 6
    llama_cpp.llama_set_n_threads = lambda _, count, __: print(count, file=open("{log}", "a"))
    import engine.llama.params as params
    real, one = params.context_params, dict(threads=1)
    params.context_params = lambda own, **sizes: real(own.model_copy(update=one), **sizes)
"""

    def settles_on(threads):
        return eventually(lambda: log.exists() and log.read_text().split()[-50:] == [threads] * 50)

    flags = ("--model", models["full"], "--model", models["window"], "--cache-dir", tmp_path)
    with patched(spying), warmslot(*flags) as server, talking(server, model="full"):
        settles_on("6")
        with talking(server, model="window"):
            settles_on("3")
        settles_on("6")


def test_the_doctor_shows_each_plan_and_fails_where_serve_would(models, config, tmp_path):
    (broken := tmp_path / "broken.gguf").write_bytes(models["full"].read_bytes()[:-999])
    tables = (
        table("sound", source=models["full"], threads=3),
        table("cut", source=broken),
        table("bare", source=models["full"], chat_template_file="gone.jinja"),
        table("typo", command="llama-sevrer -m a.gguf"),
        table("command", command=f"env llama-server -m {models['full']} --port 1"),
    )
    result = run("doctor", "--cache-dir", tmp_path, *config("".join(tables)))
    assert result.returncode == 1
    assert "3 threads" in result.stdout and "--port PORT --slot-save-path" in result.stdout
    for cause in ("cut: ", "broken.gguf", "bare: ", "gone.jinja", "typo: ", "llama-sevrer"):
        assert cause in result.stderr
    assert "sound" not in result.stderr
