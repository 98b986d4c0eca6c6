"""Servers that only speak OpenAI's API. None can be installed here, so these are stand-ins."""

import json
from collections import Counter
from contextlib import contextmanager

import pytest
from aiohttp import web

from tests.support.fakes import fake_server
from tests.support.servers import chat, gateway, llama_server, post, stream, through, user
from tests.support.teams import keys_toml

CHAT = "/v1/chat/completions"
HELLO = {"messages": [user("Hi")], "max_tokens": 9}
UNKNOWN_ROUTES = {
    "200": lambda: web.json_response({"error": "Unexpected endpoint or method. (GET /props)"}),
    "403": lambda: web.json_response({"error": {"message": "Not allowed"}}, status=403),
    "page": lambda: web.Response(text="<!doctype html>", content_type="text/html"),
}


@contextmanager
def thinker(*, vendor="library", unknown_route=lambda: web.Response(status=404), refuse=None):
    async def list_models(_):
        return web.json_response({"data": [{"id": "thinker", "owned_by": vendor}]})

    async def complete(request):
        seen.append(await request.json())
        if refuse:
            return refuse()
        said = {"role": "assistant", "content": "Four", "reasoning": "two and two"}
        choice = {"index": 0, "finish_reason": "stop"}
        reply = {"usage": {"prompt_tokens": 9, "completion_tokens": 4}}
        if seen[-1].get("stream"):
            chunk = json.dumps(reply | {"choices": [choice | {"delta": said}]})
            return web.Response(text=f"data: {chunk}\n\ndata: [DONE]\n\n")
        return web.json_response(reply | {"choices": [choice | {"message": said}]})

    async def anything_else(_):
        return unknown_route()

    seen = []
    routes = [web.get("/v1/models", list_models), web.post(CHAT, complete)]
    with fake_server([*routes, web.route("*", "/{rest:.*}", anything_else)]) as server:
        server.seen = seen
        yield server


@pytest.mark.parametrize("answer", UNKNOWN_ROUTES)
def test_a_server_is_usable_however_it_answers_a_route_that_it_lacks(answer):
    with (
        thinker(unknown_route=UNKNOWN_ROUTES[answer]) as upstream,
        gateway(*through(upstream)) as server,
    ):
        assert chat(server, [user("Hi")]).text == "Four"
        assert post(server, "/v1/audio/speech", {"input": "a"}).is_success == (answer == "page")


def test_a_llama_server_that_refuses_our_key_is_not_taken_for_another_kind(models):
    with (
        llama_server(models["full"], "--api-key", "secret") as upstream,
        gateway("--model", models["window"], *through(upstream)) as server,
    ):
        assert "it needs a key" in server.output


def test_thinking_goes_by_both_names():
    with thinker() as upstream, gateway(*through(upstream)) as server:
        message = chat(server, [user("Hi")]).message
        assert message["reasoning"] == message["reasoning_content"] == "two and two"
        blocks = post(server, "/v1/messages", HELLO | {"thinking": {"type": "adaptive"}}).json()
        assert [block.get("thinking") for block in blocks["content"]] == ["two and two", None]
        assert "two and two" in str(stream(server, "/v1/responses", {"input": "Hi"}))
        lines = post(server, "/api/chat", HELLO | {"model": "thinker"}).text.splitlines()
        assert json.loads(lines[0])["message"]["thinking"] == "two and two"

        history = [user("Hi"), {"role": "assistant", "content": blocks["content"]}, user("More")]
        post(server, "/v1/messages", HELLO | {"messages": history})
        assert upstream.seen[-1]["messages"][1]["reasoning"] == "two and two"
        assert not any("reasoning_effort" in body for body in upstream.seen)


@pytest.mark.parametrize(("vendor", "effort"), [("library", "none"), ("vllm", None)])
def test_thinking_is_turned_off_in_the_servers_own_words(vendor, effort):
    with thinker(vendor=vendor) as upstream, gateway(*through(upstream)) as server:
        post(server, "/v1/messages", HELLO | {"thinking": {"type": "disabled"}})
        post(server, "/api/chat", HELLO | {"model": "thinker", "think": False})
    assert [body.get("reasoning_effort") for body in upstream.seen] == [effort] * 2
    assert upstream.seen[0]["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(("sent", "told"), [(200, 400), (403, 403), (429, 429), (503, 503)])
def test_a_refusal_reaches_the_client_and_leaves_the_server_up(sent, told):
    def refuse():
        return web.json_response({"error": "Not this one"}, status=sent)

    with thinker(refuse=refuse) as upstream, gateway(*through(upstream)) as server:
        for is_stream in (False, True):
            answer = post(server, CHAT, HELLO | {"stream": is_stream})
            assert (answer.status_code, answer.json()["error"]["message"]) == (told, "Not this one")
            assert ("Retry-After" in answer.headers) == (told in (429, 503))
        assert len(upstream.seen) == 2 and "is down" not in server.output


def test_a_request_that_a_full_server_refuses_goes_to_another():
    with (
        thinker(refuse=lambda: web.json_response({"error": "busy"}, status=503)) as full,
        thinker() as free,
        gateway(*through(full, free)) as server,
    ):
        assert all(chat(server, [user(str(number))]).text for number in range(4))
        assert full.seen and json.loads(server.get("/health"))["status"] == "ok"


def test_the_first_scope_to_use_a_server_keeps_it_until_its_keys_are_revoked(config, tmp_path):
    with thinker() as upstream:
        flags = (*through(upstream), *config(keys_toml("red", "blue")), "--cache-dir", tmp_path)

        def statuses(*keys):
            return [post(server, CHAT, HELLO, key).status_code for key in keys]

        with gateway(*flags) as server:
            assert statuses("red", "blue", "admin", "red") == [200, 403, 403, 200]
        with gateway(*flags) as server:
            assert "reserve it" in post(server, CHAT, HELLO, "blue").json()["error"]["message"]
            config(keys_toml("blue"))
            assert statuses("blue", "admin") == [200, 403]


def test_of_two_scopes_that_arrive_at_two_replicas_one_is_served(config, redis):
    with thinker() as upstream:
        flags = (*through(upstream), *config(keys_toml("red", "blue")), "--redis", redis.url)
        with gateway(*flags) as first, gateway(*flags) as second:
            asked = [(first, "red"), (second, "blue"), (second, "red")]
            answers = Counter(post(one, CHAT, HELLO, key).status_code for one, key in asked)
    assert answers == {200: 2, 403: 1}
