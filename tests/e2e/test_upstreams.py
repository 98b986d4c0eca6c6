"""Real llama-servers behind the gateway. Tokens are counted by the servers' own metrics."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from aiohttp import web

from bench import servers as raw
from bench import tools
from tests.support import tiny_models
from tests.support.certificates import self_signed
from tests.support.fakes import fake_server
from tests.support.servers import (
    chat,
    computed,
    eventually,
    gateway,
    http,
    llama_server,
    post,
    records,
    replay,
    run,
    stream,
    system,
    talking,
    text,
    through,
    user,
)


@pytest.fixture
def pair(models, tmp_path):
    flags = ("-np", 4, "-c", 16384, "--slot-save-path", tmp_path)
    with llama_server(models["full"], *flags) as a, llama_server(models["full"], *flags) as b:
        yield a, b


@pytest.mark.parametrize("workload", ["team", "agents", "documents"])
def test_slot_files_bring_two_servers_near_the_ideal(pair, workload):
    with gateway(*through(*pair)) as server:
        probes = computed(*pair)
        result = replay(workload, server)

    assert computed(*pair) <= 1.15 * result["ideal"]
    assert computed(*pair) - probes == result["computed"]  # so priming is counted too
    assert min(map(computed, pair)) > probes


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("full", ""),
        ("full", "--slot-save-path {}"),
        ("window", "-np 4 --slot-save-path {}"),
        ("hybrid", "-np 4 --slot-save-path {}"),
    ],
)
def test_a_server_computes_no_more_than_it_would_alone(models, kind, flags, tmp_path):
    """One request at a time, so both runs are exact. `bench.never_worse` tries concurrent ones."""
    flags = ("-c", 16384, *flags.format(tmp_path).split())

    def cost(upstream, front):
        before, chance = computed(upstream), random.Random(0)
        histories = [[system(text(0, 400))] for _ in range(6)]
        for turn in range(24):
            history = chance.choice(histories)
            history.append(user(text(turn, 40)))
            body = {"messages": history, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
            reply = post(front, "/v1/chat/completions", body).json()
            history.append(reply["choices"][0]["message"])
        return computed(upstream) - before

    with llama_server(models[kind], *flags) as alone:
        direct = cost(alone, alone)
    with llama_server(models[kind], *flags) as upstream, gateway(*through(upstream)) as server:
        assert cost(upstream, server) <= direct


@pytest.mark.parametrize("flags", [(), ("-np", 4)])
def test_probing_destroys_no_cache(models, tmp_path, flags):
    conversations = [[user(text(seed, 400))] for seed in range(3)]
    with llama_server(models["full"], "--slot-save-path", tmp_path, *flags) as upstream:

        def cached(messages):
            reply = post(upstream, "/v1/chat/completions", {"messages": messages, "max_tokens": 1})
            return reply.json()["timings"]["cache_n"]

        assert max(map(cached, conversations)) < 20
        report = run("doctor", *through(upstream)).stdout
        assert min(map(cached, conversations)) > 400
    assert ("keep their contents" in report) == bool(flags) != ("add -np 4" in report)


def test_the_doctor_tells_shared_folders_from_separate_ones(models, pair, tmp_path):
    (other := tmp_path / "other").mkdir()
    with llama_server(models["full"], "-np", 4, "--slot-save-path", other) as loner:
        assert "are shared" in run("doctor", *through(*pair)).stdout
        assert "same --slot-save-path" in run("doctor", *through(pair[0], loner)).stdout
    dead = run("doctor", *through(loner))
    assert dead.returncode == 1 and "is down" in dead.stderr


def test_conversations_stay_warm_across_replicas_and_outlive_redis_and_an_upstream(pair, redis):
    flags = (*through(*pair), "--redis", redis.url)
    with gateway(*flags) as first, gateway(*flags) as second, ThreadPoolExecutor(4) as threads:
        histories = [[system(text(0, 600))] for _ in range(10)]

        def take_turns(turn):
            def take_turn(number):
                history = histories[number]
                history.append(user(text(f"{number} {turn}", 100)))
                reply = chat([first, second][(turn + number) % 2], history)
                history.append(reply.message)
                return reply.computed

            return list(threads.map(take_turn, range(10)))

        take_turns(0)
        assert max(max(take_turns(turn)) for turn in (1, 2, 3)) < 130

        redis.kill()
        take_turns(4)
        assert json.loads(first.get("/health"))["redis"] == "down"
        redis.start()
        eventually(lambda: all(one.metric("warmslot_redis_up") for one in (first, second)))
        take_turns(5)
        assert max(take_turns(6)) < 130

        pair[0].kill()
        take_turns(7)
        pair[0].start()
        eventually(lambda: json.loads(first.get("/health"))["status"] == "ok")


def test_a_stream_that_loses_its_upstream_ends_in_an_error_event(models):
    with llama_server(models["full"]) as upstream, gateway(*through(upstream)) as server:
        with talking(server) as (_, lines):
            upstream.kill()
            last = [line for line in lines if line][-1]
        assert "failed" in json.loads(last[6:])["error"]["message"]
        refusal = post(server, "/completion", {"prompt": "Hi"})
        assert refusal.status_code == 503 and refusal.headers["Retry-After"]


def test_a_frozen_upstream_or_worker_hangs_nobody(models):
    with (
        llama_server(models["window"]) as upstream,
        gateway("--model", models["full"], *through(upstream)) as server,
        talking(server, model="window") as (_, lines),
    ):
        upstream.process.send_signal(signal.SIGSTOP)
        server.children[0].suspend()
        assert chat(server, [user("Hi")], model="full", padding="x" * 2**20).text
        assert "stopped answering" in [line for line in lines if line][-1]


def test_unrelated_models_of_one_name_are_not_mixed(models):
    with (
        llama_server(models["hybrid"], "--alias", "full") as namesake,
        llama_server(models["full"]) as same,
        gateway("--model", models["full"], *through(same, namesake)) as server,
    ):
        assert len(json.loads(server.get("/v1/models"))["data"]) == 2
        homes = {chat(server, [user(text(n, 99))], model="full").backend for n in range(6)}
        assert "worker-0" in homes and f"127.0.0.1:{namesake.port}" not in homes


def test_a_worker_and_an_upstream_of_one_model_are_weighed_together(models):
    """Their hash chains differ in length, and a request in flight has one or the other."""
    history = [user("Hi"), {"role": "assistant", "content": text(1, 600)}, user("More")]
    with (
        llama_server(models["full"], "-np", 1) as upstream,
        gateway("--model", models["full"], *through(upstream)) as server,
        talking(server) as (other, _),
        talking(server, messages=history) as (same, _),
    ):
        assert other.headers["X-Warmslot-Backend"] != same.headers["X-Warmslot-Backend"]
        assert chat(server, history).backend == "worker-0"


def test_a_busy_model_does_not_hold_up_another(models):
    flags = ("--model", models["full"], "--model", models["window"], "--slots", 1)
    with (
        gateway(*flags) as server,
        ThreadPoolExecutor(20) as threads,
        talking(server, model="full", n=8),
    ):
        for _ in range(20):
            threads.submit(chat, server, [user("Hi")], model="full")
        eventually(lambda: server.metric("warmslot_queued_requests") == 20)
        chat(server, [user("Hi")], model="window")
        assert server.metric("warmslot_queued_requests") == 20


def test_a_swapped_model_is_noticed(models):
    with llama_server(models["full"]) as upstream, gateway(*through(upstream)) as server:
        upstream.stop()
        upstream.command[2] = str(models["hybrid"])
        upstream.start()
        eventually(lambda: json.loads(server.get("/v1/models"))["data"][0]["id"] == "hybrid")


def test_requests_go_by_model_alias_and_default(models, config):
    settings = config('default_model = "window"\n[aliases]\nfast = "full"')
    with ExitStack() as stack:
        upstream = stack.enter_context(llama_server(models["window"], "--api-key", "secret"))
        remote = stack.enter_context(
            raw.warmslot(
                "--model",
                models["hybrid"],
                "--api-key",
                "secret",
                "--cache-disk",
                0,
                command="worker",
            )
        )
        flags = ("--model", models["full"], *through(upstream, remote), "--upstream-key", "secret")
        server = stack.enter_context(gateway(*flags, *settings))

        listed = {model["id"] for model in json.loads(server.get("/v1/models"))["data"]}
        assert listed == {"full", "fast", "window", "hybrid"}
        for name, where in [
            ("fast", "worker-0"),
            ("hybrid", remote.port),
            ("other", upstream.port),
        ]:
            assert chat(server, [user("Hi")], model=name).backend.endswith(str(where))
        assert chat(server, [user("Hi")], model="hybrid", deterministic=True).text
        refusal = post(server, "/completion", {"prompt": "Hi", "deterministic": True}).json()
        assert refusal["error"]["param"] == "deterministic"
        assert post(remote, "/completion", {"prompt": "Hi"}).status_code == 401


def test_no_other_model_stands_in_for_a_configured_one_that_has_yet_to_answer(models, config):
    settings = config('default_model = "window"\n[aliases]\nlarge = "window"')
    with llama_server(models["full"]) as early, llama_server(models["window"]) as late:
        late.stop()
        with gateway(*through(early, late), *settings) as server:

            def status(name):
                return post(
                    server, "/completion", {"model": name, "prompt": "Hi", "n_predict": 1}
                ).status_code

            assert [*map(status, ("full", "large", "other"))] == [200, 503, 503]
            late.start()
            eventually(lambda: status("large") == 200)
            assert chat(server, [user("Hi")], model="other").backend.endswith(str(late.port))


@pytest.mark.parametrize("settings", ["", 'default_model = "full"'])
def test_a_name_that_nobody_has_listed_waits_for_every_upstream(models, config, settings):
    with llama_server(models["full"]) as early, llama_server(models["window"]) as late:
        late.stop()
        with gateway(*through(early, late), *config(settings)) as server:

            def ask(name):
                return post(server, "/completion", {"model": name, "prompt": "Hi", "n_predict": 1})

            assert [ask(name).status_code for name in ("full", None, "window")] == [200, 200, 503]
            late.start()
            eventually(lambda: ask("window").status_code == 200)
            assert ask("window").headers["X-Warmslot-Backend"].endswith(str(late.port))


TWO_SCOPES = 'keys = [{name = "a", key = "a"}, {name = "b", key = "b"}]'


@pytest.mark.parametrize("keys", ["", TWO_SCOPES])
def test_a_routers_models_are_listed_without_being_loaded(models, config, keys):
    port = raw.free_port()
    folder = models["full"].parent
    command = [tools.packaged_llama_server(), "--models-dir", folder, "--port", port]
    with (
        raw.Server(command, port, raw.is_healthy) as router,
        gateway(*through(router), *config(keys)) as server,
    ):

        def loaded():
            listed = json.loads(router.get("/models"))["data"]
            return {model["id"] for model in listed if model["status"]["value"] != "unloaded"}

        listed = {model["id"] for model in json.loads(server.get("/v1/models", "a"))["data"]}
        assert (listed, loaded()) == (set(tiny_models.ARCHITECTURES), set())
        assert (
            post(server, "/completion", {"model": "other", "prompt": "Hi"}, "a").status_code == 404
        )
        chat(server, [user("Hi")], "a", model="window")
        assert loaded() == {"window"}
        eventually(lambda: "chat_template" in server.get("/props?model=window", "a"))


def test_tls_is_verified(models, tmp_path, config):
    key, certificate = self_signed(tmp_path)
    port = raw.free_port()
    tls = ["--ssl-key-file", key, "--ssl-cert-file", certificate, "--port", port]
    with raw.Server(
        [tools.packaged_llama_server(), "-m", models["full"], *tls], port, raw.is_listening
    ):
        url = f"https://127.0.0.1:{port}"
        with gateway(*config(f'[[upstream]]\nurl = "{url}"\nca_file = "{certificate}"')) as server:
            assert chat(server, [user("Hi")]).text
        assert "certificate" in run("doctor", "--upstream", url).stderr


def bare_server(seen, fail_first=0):
    """Like Ollama: chat and a model list, but no tokenizer, timings or slots."""

    async def list_models(_):
        return web.json_response({"data": [{"id": "bare:latest"}]})

    async def complete(request):
        seen.append(await request.json())
        if len(seen) <= fail_first:
            return web.Response(text=": a comment, and then nothing\n\n")
        choice = {"index": 0, "finish_reason": "stop", "message": user("Yes"), "delta": {}}
        reply = {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}
        if seen[-1].get("stream"):
            return web.Response(text=f"data: {json.dumps(reply)}\r\n\r\ndata: [DONE]\r\n\r\n")
        return web.json_response(reply)

    return fake_server(
        [web.get("/v1/models", list_models), web.post("/v1/chat/completions", complete)]
    )


def test_a_server_without_a_tokenizer_is_routed_by_its_messages_and_images():
    seen = []

    def picture(number):
        return [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{number}"}}]

    with bare_server(seen) as a, bare_server(seen) as b, gateway(*through(a, b)) as server:
        histories = [[user(picture(number))] for number in range(6)]
        homes = [
            chat(server, history, id_slot=3, n_cache_reuse=8, z=1).backend for history in histories
        ]
        for history, home in reversed(list(zip(histories, homes, strict=True))):
            later = [*history, {"role": "assistant", "content": "Yes"}, user("More")]
            assert chat(server, later, cache_prompt=True).backend == home

    assert len(set(homes)) == 2
    assert seen[0]["messages"] == histories[0]
    assert (seen[0]["model"], seen[0]["cache_prompt"], seen[0]["z"]) == ("bare:latest", True, 1)
    assert not {"id_slot", "n_cache_reuse"} & seen[0].keys()


def test_a_request_is_retried_until_its_first_token():
    seen = []
    with bare_server(seen, fail_first=2) as flaky, gateway(*through(flaky)) as server:
        chunks = stream(server, "/v1/chat/completions", {"messages": [user("Hi")]})
        assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
        assert len(seen) == 3 and eventually(lambda: records(server))[0]["status"] == 200


def test_rerank_and_audio_pass_through():
    async def list_models(_):
        return web.json_response({"data": [{"id": "ears"}]})

    async def echo(request):
        return web.Response(body=await request.read(), content_type="audio/wav")

    routes = [web.get("/v1/models", list_models), web.post("/v1/{route:.+}", echo)]
    with fake_server(routes) as upstream, gateway(*through(upstream)) as server:
        assert post(server, "/v1/rerank", {"query": "q"}).json() == {"query": "q", "model": "ears"}
        upload = {"data": {"model": "ears"}, "files": {"file": b"\xff\x00sound"}}
        heard = http.post(server.url + "/v1/audio/transcriptions", **upload)
        assert b"\xff\x00sound" in heard.content and heard.headers["Content-Type"] == "audio/wav"
