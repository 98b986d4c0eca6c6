"""Teams share llama-servers at full speed, and none reuses a token of another's."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from redis import Redis

from gateway.state import presence, redis_link
from tests.support import tiny_bert
from tests.support.fakes import cable
from tests.support.in_process import gateway_in_process
from tests.support.servers import (
    LOGPROBS,
    chat,
    computed,
    eventually,
    gateway,
    http,
    llama_server,
    post,
    records,
    replay,
    system,
    talking,
    text,
    through,
    user,
)
from tests.support.teams import (
    EXACT,
    TEAMS,
    TOLERANCE,
    Chat,
    cold,
    keys,
    keys_toml,
    longest_shared,
    rendered,
)

SECRET = [user(text("secret", 600))]


@pytest.fixture
def hasty(monkeypatch):
    """Replicas miss each other five times as fast, also at a stall. So no test counts on a hit."""
    monkeypatch.setattr(redis_link, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(presence, "SILENT_SECONDS", 0.5)
    monkeypatch.setattr(presence, "LAPSE_SECONDS", 2)
    monkeypatch.setattr(presence, "WAIT_TO_STRAY_SECONDS", 1.0)


@pytest.fixture
def replicas(redis):
    """Two gateways, each with a `plug` for its cable to Redis."""

    def start(stack, *upstreams, teams=TEAMS):
        for _ in range(2):
            line = stack.enter_context(cable(redis.port))
            settings = {"upstream": [one.url for one in upstreams], "keys": keys(*teams)}
            replica = stack.enter_context(gateway_in_process(redis=line.url, **settings))
            replica.plug = line.plug
            yield replica

    return start


@pytest.mark.parametrize(
    ("build", "kind", "servers"),
    [
        ("packaged", "full", 2),
        ("matching", "full", 1),
        ("matching", "full", 2),
        ("matching", "hybrid", 1),
    ],
)
def test_three_teams_compute_no_more_than_each_would_alone(
    start, models, folder, config, kind, servers
):
    with ExitStack() as stack, ThreadPoolExecutor(3) as threads:
        flags = ("-np", 2, "--slot-save-path", folder)
        upstreams = [stack.enter_context(start(models[kind], *flags)) for _ in range(servers)]
        server = stack.enter_context(gateway(*through(*upstreams), *config(keys_toml(*TEAMS))))
        # All three say the very same things.
        results = list(threads.map(lambda t: replay("team", server, scale=0.06, keys=[t]), TEAMS))
        first = {record["key"]: record for record in sorted(records(server), key=_last_placed)}
        assert computed(*upstreams) <= 1.15 * sum(result["ideal"] for result in results)
    assert [first[team]["cached_tokens"] for team in TEAMS] == [0, 0, 0]
    assert all(result["computed"] >= result["ideal"] for result in results)


def _last_placed(record):
    return record["seconds"] - record["queue_seconds"] - record["time"]


@pytest.mark.parametrize("flags", ["", "-np 2 --slot-save-path {}"])
def test_keys_that_ask_nothing_cost_nothing(start, models, folder, config, tmp_path, flags):
    (prompt := tmp_path / "prompt.txt").write_text(text("warm", 400))
    settings = (*config(keys_toml("red")), "--warm", prompt)
    with (
        start(models["full"], *flags.format(folder).split()) as upstream,
        gateway(*through(upstream), *settings) as server,
    ):
        assert computed(upstream) < 2 * 400
        config(keys_toml(*TEAMS) if not flags else keys_toml("red"))
        chats = [Chat(number, key="red") for number in range(6)]
        for _ in range(2):
            replies = [one.take_turn(server, 300) for one in chats]
        assert len(chat(server, [user("Hi")], "red", n=2).body["choices"]) == 2
    assert all(reply.computed <= one.ideal for one, reply in zip(chats, replies, strict=True))


@pytest.mark.parametrize("flags", ["", "-np 1", "-np 1 -sps 0.9", "-np 1 --slot-save-path {}"])
def test_a_teams_own_slot_does_not_open_the_ram_cache_to_it(start, models, folder, config, flags):
    """A slot that is dissimilar, or mostly unwanted, makes newer builds search everyone's."""
    with (
        start(models["full"], *flags.format(folder).split()) as upstream,
        gateway(*through(upstream), *config(keys_toml(*TEAMS))) as server,
    ):
        for number, (opening, own) in enumerate([(70, 5), (300, 5), (300, 900)]):
            start_of_secret = text(number, opening)
            secret = [user(start_of_secret + text("rest", 1500))]
            chat(server, secret, "red")
            chat(server, [user("Push it into the RAM cache")], "green")
            chat(server, [user(start_of_secret + text("own", own))], "blue", max_tokens=1)
            before = computed(upstream)
            assert opening - 64 < chat(server, secret, "blue").cached < opening + 10
            assert computed(upstream) - before > 1490


def test_a_stray_field_cannot_make_the_guard_vouch_for_another_prompt(start, models, config):
    own, guess = [user(text("own", 600))], {"prompt": text("secret", 600), "n_predict": 1}
    with (
        start(models["full"], "-np", 1) as upstream,
        gateway(*through(upstream), *config(keys_toml(*TEAMS))) as server,
    ):
        post(server, "/completion", guess, "red").raise_for_status()
        chat(server, own, "blue")
        reply = post(server, "/completion", guess | {"messages": own}, "blue").json()
    assert reply["timings"]["cache_n"] <= 1  # its own BOS token


def test_an_embedding_reuses_no_other_teams_text(start, build, models, config):
    """Only the server's log says how much of a text it reused."""
    flags = ("--embeddings", "--pooling", "last", "--verbose")
    with (
        start(models["full"], *flags) as upstream,
        gateway(*through(upstream), *config(keys_toml(*TEAMS))) as server,
    ):

        def reuses(key):
            logged = len(upstream.output)
            post(server, "/v1/embeddings", {"input": text("secret", 400)}, key).raise_for_status()
            eventually(lambda: "stop processing: n_tokens = 401" in upstream.output[logged:])
            return "n_tokens = 400, memory_seq_rm" in upstream.output[logged:]

        is_kept = build == "packaged"
        assert [*map(reuses, ("red", "red", "blue", "blue", "red"))] == [0, is_kept, 0, is_kept, 0]
        assert chat(server, SECRET, "red").cached <= 1
        assert chat(server, SECRET, "red").cached > 600


def test_teams_share_a_model_that_only_embeds(start, config, tmp_path):
    tiny_bert.write(model := tmp_path / "bert.gguf")
    with (
        start(model, "--embeddings") as upstream,
        gateway(*through(upstream), *config(keys_toml(*TEAMS))) as server,
    ):
        vectors = [post(server, "/v1/embeddings", {"input": "a b"}, team).json() for team in TEAMS]
    assert all(one["data"] == vectors[0]["data"] for one in vectors)


def test_a_call_that_outlives_its_client_lands_in_no_other_teams_slot(
    start, models, folder, config
):
    with (
        start(models["full"], "-np", 1, "--slot-save-path", folder) as upstream,
        cable(upstream.port, "http", lambda data: 0.3 * data.startswith(b"POST /v1/chat")) as line,
        gateway(*through(line), *config(keys_toml(*TEAMS))) as server,
    ):
        for key in ("blue", "red"):
            chat(server, [user("Hi")], key)
        body, key = {"messages": SECRET, "max_tokens": 1}, {"x-api-key": "red"}
        with pytest.raises(httpx.ReadTimeout):
            http.post(server.url + "/v1/chat/completions", json=body, headers=key, timeout=0.15)
        assert chat(server, SECRET, "blue").cached < 10


def test_a_replica_that_is_killed_costs_one_team_with_an_admin_nothing(models, replicas):
    with llama_server(models["full"]) as upstream, ExitStack() as stack:
        connected, gone = replicas(stack, upstream, teams=["red"])
        gone.plug(False)
        assert post(gone, "/completion", {"prompt": "Hi"}, "admin").status_code == 503
        time.sleep(presence.SILENT_SECONDS + redis_link.HEARTBEAT_SECONDS)  # until it is missed
        chats = [Chat(number, key="red") for number in range(6)]
        for _ in range(2):
            replies = [one.take_turn(connected, 300) for one in chats]
    assert all(reply.computed <= one.ideal for one, reply in zip(chats, replies, strict=True))


@pytest.mark.parametrize("flags", ["", "--ctx-checkpoints 0"])
def test_teams_keep_their_cache_and_no_more_on_a_window_model(start, models, folder, config, flags):
    with (
        start(models["window"], "-np", 2, "--slot-save-path", folder, *flags.split()) as upstream,
        gateway(*through(upstream), *config(keys_toml(*TEAMS))) as server,
    ):
        chats = [Chat("the same", text("preamble", 300), team) for team in TEAMS]
        assert [one.take_turn(server).cached for one in chats] == [0, 0, 0]
        chats[0].take_turn(server, 4500)
        chat(server, [user("Push it into the RAM cache")], "red")
        chat(server, [user("And from the other slot")], "red")
        assert chats[1].take_turn(server, 4500).computed > 4500
        assert flags or chats[2].take_turn(server).computed <= chats[2].ideal


def test_a_lone_gateway_with_one_team_goes_on_at_full_speed_without_redis(models, config, redis):
    with (
        llama_server(models["full"]) as upstream,
        gateway(*through(upstream), *config(keys_toml("red")), "--redis", redis.url) as server,
    ):
        redis.kill()
        chats = [Chat(number, key="red") for number in range(6)]
        for _ in range(2):
            replies = [one.take_turn(server, 300) for one in chats]
        assert post(server, "/completion", {"prompt": "Hi"}, "admin").status_code == 503
    assert all(reply.computed <= one.ideal for one, reply in zip(chats, replies, strict=True))


def test_a_hang_up_costs_a_team_little(start, models, folder, config):
    with (
        start(models["full"], *EXACT, "-np", 1, "--slot-save-path", folder) as upstream,
        gateway(*through(upstream), *config(keys_toml(*TEAMS))) as server,
    ):
        chat(server, [user("Hi")], "blue")
        with talking(server, "red", messages=SECRET):
            pass
        messages = [*SECRET, {"role": "assistant", "content": "Well"}, user("Go on")]
        reply = chat(server, messages, "red", **LOGPROBS)
        assert reply.cached > 600
        assert reply.top_logprobs == pytest.approx(cold(upstream, messages), abs=TOLERANCE)


@pytest.mark.parametrize("remembers", [True, False])
def test_a_gateway_that_restarts_still_keeps_teams_apart(
    start, models, config, tmp_path, remembers
):
    with start(models["full"]) as upstream:
        flags = (*through(upstream), *(("--cache-dir", tmp_path) if remembers else ()))
        with gateway(*flags, *config(keys_toml("red"))) as server:
            chat(server, SECRET, "red")
        with gateway(*flags, *config(keys_toml("blue"))) as server:
            assert chat(server, SECRET, "blue").cached == 0


def test_a_server_that_restarts_is_one_teams_again(models, config):
    with (
        llama_server(models["full"]) as upstream,
        gateway(*through(upstream), *config(keys_toml("red"))) as server,
    ):
        for key in ("red", "admin"):
            chat(server, SECRET, key)
        assert post(server, "/completion", {"prompt": "Hi", "n": 2}, "red").status_code == 400
        upstream.kill()
        upstream.start()
        assert chat(server, SECRET, "red").cached == 0
        assert chat(server, SECRET, "red", n=2).cached > 600


def test_a_second_team_waits_for_requests_that_named_no_slot(models, config):
    with (
        llama_server(models["full"]) as upstream,
        gateway(*through(upstream), *config(keys_toml(*TEAMS))) as server,
        ThreadPoolExecutor(1) as thread,
    ):
        with talking(server, "red", messages=SECRET):
            waiting = thread.submit(chat, server, SECRET, "blue")
            eventually(lambda: server.metric("warmslot_queued_requests", "admin") == 1)
        assert waiting.result().cached == 0


@pytest.mark.parametrize("flags", ["", "-np 1", "-np 2 --slot-save-path {}"])
def test_a_replica_without_redis_leaves_nothing_for_another_team(
    start, models, folder, replicas, flags, request
):
    if "slot-save" not in flags:
        request.getfixturevalue("hasty")
    flags = flags.format(folder)
    with start(models["full"], *EXACT, *flags.split()) as upstream, ExitStack() as stack:
        connected, lost = replicas(stack, upstream)
        for number in range(4):
            chat(connected, [user(text(number, 200))], "blue")
        lost.plug(False)
        secrets = [[user(text(number, 200) + text("secret", 100))] for number in range(4)]
        for secret in secrets:
            assert chat(lost, secret, "red", **LOGPROBS).cached == 0
        replies = [chat(connected, secret, "blue", **LOGPROBS) for secret in secrets[::-1]]
        assert max(reply.cached for reply in replies) < 220
        assert replies[-1].top_logprobs == pytest.approx(cold(upstream, secrets[0]), abs=TOLERANCE)
    if "slot-save" in flags:  # the others have their files, and all slots but one
        assert sum(reply.cached > 100 for reply in replies) >= 3


def test_a_replica_stops_sharing_a_server_before_the_others_stop_allowing_for_it(
    models, replicas, hasty, monkeypatch
):
    monkeypatch.setattr(presence, "STRAY_SECONDS", 2)
    with llama_server(models["full"]) as upstream, ExitStack() as stack:
        _, lost = replicas(stack, upstream)

        def ask():
            return post(lost, "/completion", {"prompt": "Hi", "n_predict": 1}, "red")

        lost.plug(False)
        eventually(lambda: ask().status_code == 503)
        assert "Redis" in ask().json()["error"]["message"]
        lost.plug(True)
        eventually(lambda: ask().status_code == 200)


FAULTS = ("first", "second", "both", "flush", "none")


class Team:
    """Knows the most that it could fairly reuse."""

    def __init__(self, name):
        self.name, self.reused, self._asked = name, 0, []

    def ask(self, replica, messages):
        prompt = rendered(messages)
        self._asked.append(prompt)  # at once, since another thread may reuse it
        reply = chat(replica, messages, self.name, max_tokens=2)
        others = [one for one in self._asked if one is not prompt]
        assert reply.prompt == len(prompt) and reply.cached <= longest_shared(prompt, others)
        self.reused += reply.cached


def guess_a_secret(chance, replicas, owner, guesser):
    """One team says something, and another says its opening and then all of it."""
    preamble = [system(text(chance.randrange(2), 300))] * (chance.random() < 0.3)
    opening = text(chance.random(), chance.choice([70, 70, 250]))
    secret = [*preamble, user(opening + text(chance.random(), 800))]
    steps = [(owner, secret), (guesser, [*preamble, user(opening)])]
    steps += [(owner, [user("Something else")])] * chance.randrange(2)
    homes = dict(zip((owner, guesser), chance.sample(replicas, 2), strict=True))
    for team, messages in [*chance.sample(steps, len(steps)), (guesser, secret)]:
        team.ask(chance.choice([*[homes[team]] * 6, *replicas]), messages)


@pytest.mark.parametrize(
    ("seed", "servers", "flags"), [(1, 2, "-np 2 --slot-save-path {}"), (2, 1, "-np 1")]
)
def test_no_mix_of_scopes_restores_and_lost_replicas_reuses_across_scopes(
    start, models, folder, replicas, hasty, redis, seed, servers, flags
):
    chance, teams = random.Random(seed), [Team(name) for name in TEAMS]
    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        flags = flags.format(folder).split()
        upstreams = [stack.enter_context(start(models["full"], *flags)) for _ in range(servers)]
        pair, store = list(replicas(stack, *upstreams)), Redis(port=redis.port)

        def guess(own_seed):
            own = random.Random(own_seed)
            guess_a_secret(own, pair, *own.sample(teams, 2))

        for fault in ["none", *chance.sample(FAULTS, len(FAULTS))]:
            under_way = [threads.submit(guess, chance.random()) for _ in range(2)]
            time.sleep(chance.random() / 20)
            for replica, name in zip(pair, ("first", "second"), strict=True):
                replica.plug(fault not in (name, "both"))
            if fault == "flush":
                store.flushall()
            for one in under_way:
                one.result()
            for _ in range(3):
                guess(chance.random())
    assert any(team.reused for team in teams)
