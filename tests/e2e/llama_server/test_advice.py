"""An operator is told, wherever they look, what a server's flags cost a team with keys."""

import json

import pytest

from tests.support.servers import chat, gateway, llama_server, post, run, through, user
from tests.support.teams import TEAMS, keys_toml


@pytest.mark.parametrize("flags", ["", "--slot-save-path {}", "-np 2 --slot-save-path {}"])
def test_every_place_says_that_default_flags_cannot_be_steered(models, folder, config, flags):
    with llama_server(models["full"], *flags.format(folder).split()) as upstream:
        settings = config(f'upstream = ["{upstream.url}"]\n{keys_toml(*TEAMS)}')
        said = [run("doctor", *settings).stdout, run("keys", "add", "new", *settings).stderr]
        with gateway(*settings) as server:
            [tile] = json.loads(server.get("/dashboard/data", "admin"))["backends"]
            said += [tile["advice"], server.output]
            chat(server, [user("Hi")], "red", n=2)  # none of that counted as a second scope
    for words in said:
        assert ("0 tokens cached" in words) == ("-np 4" in words) == ("-np" not in flags)
        assert ("--slot-save-path" in words) == (not flags)
    assert ("the best ones" in said[0]) == ("-np" in flags)


def test_the_doctor_finds_no_fault_with_good_flags_on_a_server_in_use(start, models, folder):
    with start(models["window"], "-np", 2, "--slot-save-path", folder) as upstream:
        assert "the best ones" in run("doctor", *through(upstream)).stdout
        for slot in range(2):
            post(upstream, "/completion", {"prompt": "Hello", "n_predict": 1, "id_slot": slot})
        assert "the best ones" in run("doctor", *through(upstream)).stdout


def test_adding_a_key_warns_even_where_the_upstreams_are_given_as_flags(config):
    assert "cannot be steered" in run("keys", "add", "new", *config("")).stderr
    assert "steered" not in run("keys", "add", "new", *config('model = "a/b"')).stderr


def test_the_doctor_disturbs_no_slot_of_a_gateway_that_is_serving(start, models, folder, tmp_path):
    with start(models["full"], "-np", 2, "--slot-save-path", folder) as upstream:
        flags = (*through(upstream), "--cache-dir", tmp_path)
        with gateway(*flags):
            before = upstream.get("/slots")
            assert "keep their contents" in run("doctor", *flags).stdout
            assert upstream.get("/slots") == before
