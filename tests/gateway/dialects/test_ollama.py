from types import SimpleNamespace

import ollama
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from engine.protocol.errors import RequestError
from gateway.dialects.base import ModelCard
from gateway.dialects.ollama import routes
from gateway.dialects.ollama.embed import Embed, Embeddings
from gateway.dialects.ollama.generate import Chat, Generate
from gateway.request import calls
from tests.gateway.dialects.support import (
    BUSY_CHUNKS,
    BUSY_WHOLE,
    TIMINGS,
    called,
    on_the_wire,
    parsed,
    refusal,
    streamed,
    whole,
)

HELLO = {"model": "tiny:latest", "messages": [{"role": "user", "content": "Hi"}]}
TOTALS = {
    "done": True,
    "prompt_eval_count": 100,
    "prompt_eval_cached_count": 64,
    "prompt_eval_duration": 1_500_000,
    "eval_count": 7,
    "eval_duration": 20_000_000,
}


def call_body(**fields):
    return Chat(HELLO | fields).call().body


@pytest.fixture
async def client():
    """The routes, on a gateway with two models that answers 418 to whatever it must relay."""
    cards = {
        name: ModelCard(name, 4096, frozenset({"tools", "completion"}), "{{ x }}", "ab", 1700000000)
        for name in ("tiny", "big:q4")
    }

    async def relayed(_):
        return web.Response(status=418)

    app = web.Application()
    service = SimpleNamespace(
        relay=lambda _: relayed, models=lambda _: cards.values(), model=lambda _, name: cards[name]
    )
    app.add_routes(routes(service))
    async with TestClient(TestServer(app)) as connected:
        yield connected


def test_a_request_streams_unless_it_says_otherwise():
    assert Chat(HELLO).call().is_stream
    assert not Chat(HELLO | {"stream": False}).call().is_stream


def test_options_take_their_llama_cpp_names_and_sizing_options_are_ignored():
    same = {"temperature": 0, "top_k": 5, "repeat_penalty": 1.1, "seed": 3, "stop": ["\n"]}
    ignored = {"num_ctx": 2048, "num_gpu": 1, "top_p": None}
    body = call_body(options=same | ignored | {"num_predict": 9, "num_keep": 4}, keep_alive="5m")
    assert body == call_body() | same | {"max_tokens": 9, "n_keep": 4}


@pytest.mark.parametrize("num_predict", [0, -1, -2])
def test_num_predict_below_one_sets_no_limit(num_predict):
    assert "max_tokens" not in call_body(options={"num_predict": num_predict})


def test_think_format_and_truncate_are_translated():
    body = call_body(think=False, format="json", truncate=True)
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert body["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert body["truncation"] == "auto"
    assert call_body(format="") == call_body()


def test_a_result_answers_the_call_of_its_name_in_any_order():
    made = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "tool_name": "b", "content": ""}, {"role": "tool", "content": ""}]
    body = call_body(messages=[{"role": "assistant", "tool_calls": made}, *results])
    assistant, *answers = body["messages"]
    names = {call["id"]: call["function"]["name"] for call in assistant["tool_calls"]}
    assert [names[answer["tool_call_id"]] for answer in answers] == ["b", "a"]


def test_generate_is_a_chat_of_one_turn_with_its_images_first():
    call = Generate({"prompt": "What?", "system": "Be brief.", "images": ["AA=="]}).call()
    system, user = call.body["messages"]
    assert (call.path, system["content"]) == (calls.CHAT, "Be brief.")
    assert [part["type"] for part in user["content"]] == ["image_url", "text"]


def test_raw_skips_the_template_and_suffix_fills_the_middle():
    raw = Generate({"prompt": "a", "raw": True, "format": "json"}).call()
    assert (raw.path, raw.body["prompt"]) == (calls.NATIVE, "a")
    assert raw.body["json_schema"] == {"type": "object"}
    fill = Generate({"prompt": "a", "suffix": "c"}).call()
    assert fill.path == calls.INFILL
    assert [fill.body[key] for key in ("input_prefix", "prompt", "input_suffix")] == ["a", "", "c"]


@pytest.mark.parametrize(
    ("dialect", "body", "param"),
    [
        (Chat, HELLO | {"options": {"temperature": "hot"}}, "options.temperature"),
        (Chat, HELLO | {"format": "yaml"}, "format"),
        (Chat, HELLO | {"tools": [{"function": {}}]}, "tools.0.function.name"),
        (Chat, {"messages": [{"role": "user", "content": ["Hi"]}]}, "messages.0.content"),
        (Generate, {"prompt": "a", "template": "{{ .Prompt }}"}, "template"),
        (Generate, {"prompt": "a", "context": [1, 2]}, "context"),
        (Generate, {"prompt": "a", "raw": True, "images": ["AA=="]}, "raw"),
        (Embed, {"input": [1]}, "input.0"),
    ],
)
def test_a_bad_field_is_named(dialect, body, param):
    assert refusal(dialect, body).param == param


def test_a_whole_reply_has_thinking_text_calls_and_counts():
    answer = on_the_wire(Chat(HELLO).reply(BUSY_WHOLE))
    message = ollama.ChatResponse(**answer).message
    assert (message.thinking, message.content) == ("Two cities.", "Let me look.")
    assert [call.function.arguments["city"] for call in message.tool_calls] == ["Oslo", "Kyōto"]
    assert (TOTALS | {"model": "tiny:latest", "done_reason": "stop"}).items() <= answer.items()


def test_a_stream_gives_pieces_then_whole_calls_then_the_counts():
    *pieces, made, last = streamed(Chat(HELLO), BUSY_CHUNKS)
    assert [piece["message"].get("thinking") for piece in pieces[:2]] == ["Two ", "cities."]
    assert [piece["message"]["content"] for piece in pieces] == ["", "", "Let me ", "look."]
    assert made["message"]["tool_calls"] == Chat(HELLO).reply(BUSY_WHOLE)["message"]["tool_calls"]
    assert not any(piece["done"] for piece in [*pieces, made])
    assert TOTALS.items() <= last.items()


def test_a_call_that_was_cut_short_is_not_made():
    answer = Chat(HELLO).reply(whole(called(0, '{"ci', "weather"), finish="length"))
    assert (answer["done_reason"], answer["message"].get("tool_calls")) == ("length", None)


def test_a_raw_stream_reads_llama_cpps_own_chunks():
    score = {"token": "a", "logprob": -0.5}
    reply = [
        {"content": "a", "stop": False, "completion_probabilities": [score]},
        {"content": "", "stop": True, "stop_type": "limit", "timings": TIMINGS},
    ]
    first, last = streamed(Generate({"prompt": "a", "raw": True, "logprobs": True}), reply)
    assert (first["response"], first["logprobs"]) == ("a", [score])
    assert (TOTALS | {"done_reason": "length"}).items() <= last.items()


def test_a_heartbeat_says_nothing_and_an_error_is_a_line():
    dialect = Chat(HELLO)
    beat, error = parsed(dialect.heartbeat() + dialect.error_event(RequestError("No.")))
    assert (beat["message"], beat["done"]) == ({"role": "assistant", "content": ""}, False)
    assert error == {"error": "No."}


def test_embeddings_come_in_the_order_of_their_texts():
    rows = [{"index": 1, "embedding": [0.0, 1.0]}, {"index": 0, "embedding": [1.0, 0.0]}]
    dialect = Embed({"model": "e", "input": ["a", "b"], "dimensions": 2})
    assert dialect.call().body == {
        "model": "e",
        "input": ["a", "b"],
        "dimensions": 2,
        "truncation": "auto",
    }
    assert dialect.reply({"data": rows})["embeddings"] == [[1.0, 0.0], [0.0, 1.0]]
    older = Embeddings({"prompt": "a"})
    assert older.call().body["input"] == "a"
    assert older.reply({"data": rows[1:]}) == {"embedding": [1.0, 0.0]}


@pytest.mark.parametrize(
    ("route", "fields", "expected"),
    [
        ("chat", {"messages": []}, {"done": True, "done_reason": "load"}),
        ("generate", {"keep_alive": 0}, {"response": "", "done_reason": "unload"}),
        ("embed", {"input": ""}, {"embeddings": []}),
        ("embeddings", {}, {"embedding": []}),
    ],
)
async def test_a_request_with_no_input_is_answered_without_a_backend(
    client, route, fields, expected
):
    response = await client.post(f"/api/{route}", json={"model": "tiny"} | fields)
    assert expected.items() <= (await response.json()).items()


async def test_a_request_with_input_is_relayed(client):
    assert (await client.post("/api/generate", json={"suffix": "c"})).status == 418


@pytest.mark.parametrize(
    ("route", "kind"), [("tags", ollama.ListResponse), ("ps", ollama.ProcessResponse)]
)
async def test_every_listed_name_has_a_tag(client, route, kind):
    listing = kind(**await (await client.get(f"/api/{route}")).json())
    assert [model.model for model in listing.models] == ["tiny:latest", "big:q4"]


@pytest.mark.parametrize("body", [{"model": "tiny"}, {"name": "big:q4"}])
async def test_show_gives_the_capabilities_and_the_context_length(client, body):
    shown = ollama.ShowResponse(**await (await client.post("/api/show", json=body)).json())
    assert (shown.capabilities, shown.template) == (["completion", "tools"], "{{ x }}")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
