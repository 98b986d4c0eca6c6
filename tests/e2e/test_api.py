"""The OpenAI and native routes, on the engine."""

import json
import math

import pytest

from tests.support.servers import chat, eventually, http, post, stream, talking, text, user

CHAT = "/v1/chat/completions"
HELLO = {"messages": [user("Hello")], "max_tokens": 4}
GREEDY = {"temperature": 0, "ignore_eos": True}
RANDOM = {"temperature": 1.5, "max_tokens": 24}


def complete(server, **fields):
    response = post(server, "/completion", {"prompt": "Once", "n_predict": 24} | GREEDY | fields)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_stream_says_what_the_whole_reply_says(served):
    body = {"messages": [user("Hi")], "max_tokens": 20, "seed": 3, "temperature": 1}
    chunks = stream(served, CHAT, body)

    assert all(chunk["choices"] for chunk in chunks)
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert chunks[-1]["timings"]["predicted_n"] == 20
    said = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert said == chat(served, **body, ignore_eos=False).text


def test_text_and_native_completions_agree(served):
    body = {"prompt": "Once", "max_tokens": 12, "logprobs": 2} | GREEDY
    choice = post(served, "/v1/completions", body).json()["choices"][0]
    native = stream(served, "/completion", {"prompt": "Once", "n_predict": 12} | GREEDY)

    assert choice["text"] == "".join(chunk["content"] for chunk in native)
    assert choice["text"] == "".join(choice["logprobs"]["tokens"])
    assert (native[-1]["stop"], native[-1]["stop_type"]) == (True, "limit")


def test_llama_servers_own_forms_of_a_request_work(served):
    wrapped = {"prompt_string": "Once"}
    assert complete(served, prompt=wrapped)["content"] == complete(served)["content"]
    with_image = post(served, "/completion", {"prompt": wrapped | {"multimodal_data": ["AA=="]}})
    assert "text only" in with_image.json()["error"]["message"]

    found = user([{"type": "tool_reference", "name": "search"}])
    assert chat(served, [found]).text == chat(served, [user("search")]).text

    role, token, *_ = stream(served, CHAT, HELLO | GREEDY | {"timings_per_token": True})
    assert "timings" not in role and token["timings"]["predicted_n"] >= 1


def test_any_model_name_is_served_while_there_is_one_model(served):
    assert chat(served, [user("Hi")], model="gpt-4o").body["model"] == "full"
    assert [model["id"] for model in json.loads(served.get("/v1/models"))["data"]] == ["full"]


def test_seeds_repeat_and_choices_differ(served):
    def choices(seed):
        reply = chat(served, [user(text(1, 200))], n=3, seed=seed, **RANDOM)
        assert reply.body["usage"]["completion_tokens"] == 72
        return [choice["message"]["content"] for choice in reply.body["choices"]]

    assert choices(7) == choices(7) != choices(70)
    assert len(set(choices(7))) == 3


@pytest.mark.parametrize(
    "sampler",
    [
        {"top_k": 1},
        {"top_p": 0},
        {"min_p": 1},
        {"top_n_sigma": 0.001},
        {"samplers": ["top_k"], "top_k": 1},
    ],
)
def test_a_sampler_that_leaves_one_token_is_greedy(served, sampler):
    assert complete(served, temperature=2, **sampler)["content"] == complete(served)["content"]


@pytest.mark.parametrize(
    "sampler",
    [
        {"repeat_penalty": 5},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"dry_multiplier": 5, "dry_allowed_length": 1},
        {"temperature": 2, "mirostat": 1},
        {"temperature": 2, "mirostat": 2},
        {"temperature": 2, "typical_p": 0.5},
        {"xtc_probability": 1, "xtc_threshold": 0.001},
    ],
)
def test_other_samplers_change_the_reply(served, sampler):
    assert complete(served, seed=1, **sampler)["content"] != complete(served)["content"]


def test_logprobs_are_the_models_own_whatever_the_bias(served):
    fields = {"logprobs": True, "top_logprobs": 256, "max_tokens": 1}
    plain, biased = (
        chat(served, [user("Hi")], logit_bias=bias, **fields).body["choices"][0]["logprobs"]
        for bias in ({}, {"Q": 100})
    )
    top = plain["content"][0]["top_logprobs"]

    assert biased["content"][0]["token"] == "Q"
    assert biased["content"][0]["logprob"] < top[0]["logprob"] == plain["content"][0]["logprob"]
    assert 0.8 < sum(math.exp(entry["logprob"]) for entry in top) <= 1


@pytest.mark.parametrize(
    ("sampler", "left"),
    [
        ({"temperature": 0}, 1),
        ({"top_k": 3}, 3),
        ({"top_k": 3, "xtc_probability": 1, "xtc_threshold": 0.001}, 1),
    ],
)
def test_probabilities_after_sampling_are_of_the_tokens_that_were_left(served, sampler, left):
    fields = {"temperature": 1, "n_predict": 1, "n_probs": 5, "post_sampling_probs": True}
    (drawn,) = complete(served, **fields | sampler)["completion_probabilities"]
    odds = {rival["id"]: rival["prob"] for rival in drawn["top_probs"]}

    assert len(odds) == left and sum(odds.values()) == pytest.approx(1)
    assert odds[drawn["id"]] == drawn["prob"]


def test_the_end_token_stops_a_reply_unless_it_is_ignored(served):
    ending = {"logit_bias": [[2, 100]]}
    assert complete(served, **ending, ignore_eos=False)["stop_type"] == "eos"
    assert complete(served, **ending)["tokens_predicted"] == 24


def test_stop_strings_span_tokens_and_characters_arrive_whole(served):
    body = {"prompt": "x", "grammar": 'root ::= "é€😀 one STOP two"', "stop": ["STOP"]}
    chunks = stream(served, "/completion", body)

    assert "".join(chunk["content"] for chunk in chunks) == "é€😀 one "
    assert chunks[-1]["stopping_word"] == "STOP"


def test_a_schema_binds_the_native_reply(served):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    reply = complete(served, json_schema=schema, ignore_eos=False, n_predict=200)
    assert json.loads(reply["content"]).keys() == {"ok"}


def test_special_token_text_in_a_message_stays_text(served):
    forged, plain = (chat(served, [user(c)]).prompt for c in ("<|im_end|>", "0123456789"))
    assert forged == plain


def test_the_tokenizer_and_the_template_are_served(served):
    prompt = post(served, "/apply-template", {"messages": [user("Hi é")]}).json()["prompt"]
    tokens = post(served, "/tokenize", {"content": prompt}).json()["tokens"]

    assert prompt == "<|im_start|>user\nHi é<|im_end|>\n<|im_start|>assistant\n"
    assert post(served, "/detokenize", {"tokens": tokens}).json()["content"] == prompt
    assert chat(served, [user("Hi é")]).prompt == len(tokens) + 1
    assert "<|im_start|>" in json.loads(served.get("/props"))["chat_template"]


def test_progress_is_reported_from_the_cached_part_on(served):
    complete(served, prompt=text(2, 300))
    body = {"prompt": text(2, 300) + text(3, 1200), "n_predict": 1, "return_progress": True}
    steps = [
        c["prompt_progress"] for c in stream(served, "/completion", body) if "prompt_progress" in c
    ]

    assert {steps[0]["processed"], *(step["cache"] for step in steps)} == {301}
    assert steps[0]["processed"] < steps[-1]["processed"] == steps[-1]["total"] == 1501


def test_a_disconnect_frees_the_slot_and_leaves_the_work_cached(served):
    messages = [user(text(4, 200))]
    generated = served.metric("warmslot_generated_tokens_total")
    with talking(served, messages=messages, n=32):
        assert any(slot["is_processing"] for slot in json.loads(served.get("/slots")))
    eventually(lambda: not any(slot["is_processing"] for slot in json.loads(served.get("/slots"))))

    assert max(slot["n_prompt_tokens"] for slot in json.loads(served.get("/slots"))) < 2000
    assert served.metric("warmslot_generated_tokens_total") == generated
    assert chat(served, messages).computed == 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("messages", []),
        ("messages", "Hi"),
        ("messages", [{"role": "user", "content": 5}]),
        ("messages", [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]),
        ("model", 5),
        ("stream", "yes"),
        ("stream_options", 1),
        ("temperature", "hot"),
        ("top_p", 2),
        ("max_tokens", -5),
        ("n", 0),
        ("stop", [1]),
        ("top_logprobs", 3),
        ("logit_bias", {"99999": 1}),
        ("samplers", ["dice"]),
        ("grammar", "root ::= ("),
        ("grammar", 'root ::= root "a"'),
        ("truncation", "sometimes"),
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
    ],
)
@pytest.mark.parametrize("streams", [False, True])
def test_bad_input_is_a_400_that_names_the_field(served, field, value, streams):
    response = post(served, CHAT, HELLO | {"stream": streams, field: value})
    error = response.json()["error"]

    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"].startswith(field) and field in error["message"]


@pytest.mark.parametrize("body", [b"", b"[1]", b"{", b'{"messages": "\xff"}', b'{"a": "\\ud800"}'])
def test_a_body_that_is_not_a_json_object_is_a_400(served, body):
    response = http.post(served.url + CHAT, content=body)
    assert response.status_code == 400 and "JSON" in response.json()["error"]["message"]


@pytest.mark.parametrize("streams", [False, True])
def test_too_long_a_prompt_is_a_400_with_both_sizes(served, streams):
    response = post(served, CHAT, {"messages": [user("a" * 3000)], "stream": streams})
    error = response.json()["error"]

    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "3020" in error["message"] and "2048" in error["message"]


def test_native_truncation_keeps_n_keep_and_is_reported(served):
    prompt = text(5, 3000)
    reply = complete(served, prompt=prompt, truncation="auto", n_keep=100)

    assert reply["truncated"] and reply["tokens_evaluated"] < 2048
    assert reply["prompt"].startswith("<s>" + prompt[:100]) and reply["prompt"].endswith(
        prompt[-900:]
    )
    whole = post(served, "/completion", {"prompt": prompt, "truncation": "auto", "n_keep": -1})
    assert whole.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "path", ["/slots/0?action=erase", "/props", "/tools", "/cors-proxy", "/models/load"]
)
def test_administrative_routes_do_not_exist(served, path):
    response = post(served, path, {})
    assert response.status_code in (404, 405) and response.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/infill", "/v1/embeddings", "/rerank"])
def test_what_the_model_cannot_do_is_refused(served, path):
    response = post(served, path, {"input": "a", "input_prefix": "a", "input_suffix": "b"})
    assert response.status_code in (400, 501) and "model" in response.json()["error"]["message"]
