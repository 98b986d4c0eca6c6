"""Streams that wait, clients that hang up and readers that stall. The worker has a single slot."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import IncompleteRead
from itertools import islice

import pytest

from gateway.http import responder
from tests.support.in_process import gateway_in_process
from tests.support.servers import chat, eventually, gateway, http, records, talking, text, user
from tests.support.sockets import unread

CHAT = "/v1/chat/completions"
CONTEXT = 32768
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
WORDY = {"stream": True, "logprobs": True, "top_logprobs": 256}  # over 15 kB a token
PROMPT_FIELDS = {
    CHAT: "messages",
    "/v1/completions": "prompt",
    "/v1/responses": "input",
    "/v1/messages": "messages",
    "/api/chat": "messages",
    "/api/generate": "prompt",
    "/completion": "prompt",
}


def request(path, prompt):
    field = PROMPT_FIELDS[path]
    limits = {"max_tokens": 4, "max_output_tokens": 16, "options": {"num_predict": 4}}
    content = {field: prompt if field == "prompt" else [user(prompt)]}
    return content | limits | {"stream": True, "ignore_eos": True}


def events(response):
    for line in response.iter_lines():
        if (data := line.removeprefix("data: ")).startswith("{"):
            yield json.loads(data)


def meaning(event):
    match event:
        case {"error": error} | {"response": {"error": dict(error)}} if error:
            return "error"
        case {"type": "message_start" | "response.created"}:
            return "start"
        case {"type": "message_stop" | "response.completed"} | {"done": True} | {"stop": True}:
            return "end"
        case {"choices": [{"finish_reason": "length"}]}:
            return "end"
        case {"choices": [{"delta": delta}]} if not delta:
            return "heartbeat"
        case {"type": "ping" | "response.in_progress"} | {"choices": [{"text": ""}]}:
            return "heartbeat"
        case {"message": {"content": ""}} | {"response": ""} | {"content": "", "tokens": []}:
            return "heartbeat"
    return "content"


@pytest.fixture(scope="module")
def impatient(models):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(responder, "HEADERS_WAIT_SECONDS", 0.3)
        patch.setattr(responder, "HEARTBEAT_SECONDS", 0.05)
        with gateway_in_process(model=str(models["full"]), slots=1, ctx=CONTEXT) as server:
            yield server


def after_waiting(server, prompt):
    """Each dialect's last event, for requests that were all queued past the header wait."""
    with ExitStack() as streams, ThreadPoolExecutor(len(PROMPT_FIELDS)) as threads:

        def wait(path):
            opened = http.stream("POST", server.url + path, json=request(path, prompt))
            response = streams.enter_context(opened)
            assert response.status_code == 200 and "X-Warmslot-Backend" not in response.headers
            stream = events(response)
            opening = [meaning(event) for event in islice(stream, 4)]
            assert opening[0] in ("start", "heartbeat") and opening[1:] == ["heartbeat"] * 3, path
            return stream

        with talking(server):
            waiting = list(threads.map(wait, PROMPT_FIELDS))
        return {path: [*stream][-1] for path, stream in zip(PROMPT_FIELDS, waiting, strict=True)}


def test_a_waiting_stream_gets_its_dialects_heartbeats_and_then_its_reply(impatient):
    endings = {path: meaning(last) for path, last in after_waiting(impatient, "Hi").items()}
    assert endings == dict.fromkeys(PROMPT_FIELDS, "end")


def test_an_error_after_the_headers_is_the_dialects_error_event(impatient):
    for path, last in after_waiting(impatient, "a" * CONTEXT).items():
        assert meaning(last) == "error" and str(CONTEXT) in json.dumps(last), path


@pytest.fixture(scope="module")
def single(models):
    flags = ("--slots", 1, "--ctx", CONTEXT, "--cache-ram", 0, "--cache-disk", 0)
    with gateway("--model", models["full"], *flags) as server:
        yield server


def slot(server):
    return json.loads(server.get("/slots"))[0]


def cancellations(server):
    return sum(record["status"] == 499 for record in records(server))


@pytest.mark.parametrize("streams", [False, True])
def test_a_disconnect_takes_a_request_out_of_the_queue(single, streams):
    with talking(single):
        before = cancellations(single)
        with unread(single, CHAT, {"messages": [user("Hi")], "stream": streams}):
            eventually(lambda: single.metric("warmslot_queued_requests") == 1)
        eventually(lambda: cancellations(single) == before + 1)

        assert single.metric("warmslot_queued_requests") == 0
        assert "backend" not in records(single)[-1] and slot(single)["is_processing"]
    eventually(lambda: not slot(single)["is_processing"])


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("prompt", [30_000, 10], ids=["prefill", "decode"])
def test_a_disconnect_stops_the_work(single, prompt, streams):
    chat(single, [user("Hi")])
    body = {"messages": [user(text(streams, prompt))], "stream": streams} | ENDLESS
    with unread(single, CHAT, body):
        eventually(lambda: slot(single)["n_prompt_tokens"] > 100)
    eventually(lambda: not slot(single)["is_processing"])

    assert slot(single)["n_prompt_tokens"] < 20_000
    assert chat(single, [user("Hi")]).text


def test_a_stalled_reader_holds_up_nobody_and_loses_nothing(single):
    body = {"messages": [user("Talk")], "max_tokens": 400, "ignore_eos": True} | WORDY
    with unread(single, CHAT, body) as stalled:
        response = stalled.getresponse()
        assert chat(single, [user("Hi")]).text
        received = response.read()

    assert 0.75 < len(received) / responder.MAX_UNREAD_BYTES < 1
    assert received.endswith(b"[DONE]\n\n")


def test_a_reader_that_falls_too_far_behind_is_dropped(single):
    with unread(single, CHAT, {"messages": [user("Talk")]} | ENDLESS | WORDY) as stalled:
        response = stalled.getresponse()
        assert chat(single, [user("Hi")]).text
        with pytest.raises((IncompleteRead, ConnectionResetError)):
            response.read()

    eventually(lambda: [record["status"] for record in records(single)[-2:]] == [499, 200])
