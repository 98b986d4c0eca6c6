"""A llama-server answers as the engine does, in every API, whole or streamed."""

import base64
import json
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import pytest

from bench import tools
from tests.support import tiny_bert
from tests.support.servers import (
    chat,
    computed,
    gateway,
    llama_server,
    post,
    stream,
    system,
    text,
    through,
    user,
)
from tests.support.teams import keys_toml

CHAT, MESSAGES, RESPONSES, OLLAMA = (
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/api/chat",
)
EMBEDDINGS = "/v1/embeddings"
KEY = "red"
AT_ONCE = {"chat_template_kwargs": {"enable_thinking": False}}
UNIT = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/Unit"}, "zone": {"const": {"name": "}"}}},
    "required": ["unit", "zone"],
    "$defs": {"Unit": {"enum": ["C", "F"]}},
}
SCHEMAS = {"clock": {"type": "object", "properties": {}}, "weather": UNIT, "news": UNIT}
FUNCTIONS = [{"parameters": schema, "name": name} for name, schema in SCHEMAS.items()]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]

whole_and_streamed = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module", params=["packaged", "matching"])
def build(request):
    return request.param


@pytest.fixture(scope="module")
def server(build, models, tmp_path_factory):
    """The engine serves `full` and `bert`, and llama-servers the other models."""
    folder, program = tmp_path_factory.mktemp("answers"), getattr(tools, f"{build}_llama_server")()
    tiny_bert.write(bert := folder / "bert.gguf")
    (config := folder / "keys.toml").write_text(keys_toml("red", "green"))
    templates = tools.llama_source() / "models" / "templates"
    thinks = ("--chat-template-file", templates / "Qwen3.5-4B.jinja")
    # Its own parser reads this template's calls, as it does those of the next.
    escapes = ("--chat-template-file", templates / "Qwen-Qwen3-0.6B.jinja")
    # llama-server holds this template's answers to no schema.
    loose = ("--chat-template-file", templates / "meetkai-functionary-medium-v3.2.jinja")
    flags = {
        "thinker": (models["full"], "-c", 32768, "-np", 2, "--slot-save-path", folder, *thinks),
        "escaper": (models["full"], "-c", 16384, *escapes),
        "loose": (models["full"], "-c", 16384, *loose),
        "plain": (models["full"], "-c", 16384),
        "encoder": (bert, "--embeddings", "-c", 256, "-np", 1),
        "narrow": (bert, "--embeddings", "-c", 256, "-np", 1, "-b", 64, "-ub", 64),
    }
    with ExitStack() as stack:
        upstreams = {
            name: stack.enter_context(llama_server(*its, "--alias", name, program=program))
            for name, its in flags.items()
        }
        ours = ("--model", models["full"], "--model", bert, "--ctx", 8192, *thinks)
        front = stack.enter_context(
            gateway(*ours, *through(*upstreams.values()), "--config", config)
        )
        front.upstreams = upstreams
        yield front


@dataclass
class Said:
    """A reply, whichever API it came by."""

    text: str = ""
    thinking: str = ""
    calls: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    ending: tuple = ()
    generated: int = 0


def ask(server, path, streams, messages=None, *, model="thinker", limit=200, stop=None, **fields):
    messages = messages or [user("Hi")]
    body = {
        CHAT: {"messages": messages, "max_tokens": limit, "stop": stop},
        MESSAGES: {"messages": messages, "max_tokens": limit, "stop_sequences": stop},
        RESPONSES: {"input": messages, "max_output_tokens": limit},
        OLLAMA: {"messages": messages, "options": {"num_predict": limit, "stop": stop}},
    }[path] | {"model": model, "stream": streams, "temperature": 0}
    if path == CHAT and streams:
        body["stream_options"] = {"include_usage": True}
    response = post(server, path, body | fields, KEY)
    assert response.status_code == 200, response.text
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    parts = [json.loads(line) for line in lines if line.startswith("{")]
    assert not any(part.get("error") for part in parts), parts
    return READERS[path](parts)


def read_chat(parts):
    said = Said(generated=parts[-1]["usage"]["completion_tokens"])
    for choice in (choice for part in parts for choice in part["choices"]):
        message = choice.get("message") or choice["delta"]
        said.text += message.get("content") or ""
        said.thinking += message.get("reasoning_content", "")
        said.logprobs += (choice.get("logprobs") or {"content": []})["content"]
        for call in message.get("tool_calls", ()):
            if call.get("id"):
                said.calls.append([call["function"]["name"], ""])
            said.calls[-1][1] += call["function"].get("arguments", "")
        said.ending = (choice["finish_reason"], choice.get("stopping_word"))
    return said


def read_messages(parts):
    said = Said()
    for part in parts:
        for piece in part.get("content") or [part.get("content_block") or part.get("delta", {})]:
            said.text += piece.get("text", "")
            said.thinking += piece.get("thinking", "")
            if piece.get("type") == "tool_use":
                is_whole = "content" in part
                said.calls.append([piece["name"], json.dumps(piece["input"]) if is_whole else ""])
            if "partial_json" in piece:
                said.calls[-1][1] += piece["partial_json"]
        if "usage" in part:
            last = part.get("delta", part)
            said.ending = (last["stop_reason"], last["stop_sequence"])
            said.generated = part["usage"]["output_tokens"]
    return said


def read_responses(parts):
    response = parts[-1].get("response", parts[-1])
    said = Said(generated=response["usage"]["output_tokens"])
    for item in response["output"]:
        if item["type"] == "function_call":
            said.calls.append([item["name"], item["arguments"]])
        elif item["type"] == "message":
            said.text += item["content"][0]["text"]
            said.logprobs += item["content"][0]["logprobs"]
    return said


def read_ollama(parts):
    return Said(
        text="".join(part["message"]["content"] for part in parts),
        thinking="".join(part["message"].get("thinking", "") for part in parts),
        logprobs=[score for part in parts for score in part.get("logprobs", ())],
        generated=parts[-1]["eval_count"],
    )


READERS = {
    CHAT: read_chat,
    MESSAGES: read_messages,
    RESPONSES: read_responses,
    OLLAMA: read_ollama,
}


def writing(reply):
    return {"grammar": f"root ::= {json.dumps(reply, ensure_ascii=False)}"}


def naming(name, path=CHAT):
    return {
        CHAT: {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": name}}},
        MESSAGES: {
            "tools": [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()],
            "tool_choice": {"type": "tool", "name": name},
        },
        RESPONSES: {
            "tools": [{"type": "function"} | function for function in FUNCTIONS],
            "tool_choice": {"type": "function", "name": name},
        },
    }[path]


@whole_and_streamed
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
@pytest.mark.parametrize("model", ["thinker", "escaper"])
def test_a_named_tool_is_the_one_that_is_called(server, model, path, streams):
    for name in SCHEMAS:
        said = ask(
            server, path, streams, model=model, stop=["unit"], **naming(name, path), **AT_ONCE
        )
        [(called, arguments)] = said.calls
        allowed = [{"unit": unit, "zone": {"name": "}"}} for unit in "CF"]
        assert (called, said.text) == (name, "")
        assert json.loads(arguments) in ([{}] if name == "clock" else allowed)
        assert said.ending[:1] in [("tool_calls",), ("tool_use",), ()]


@pytest.mark.parametrize("model", ["thinker", "escaper", "loose"])
def test_naming_a_tool_leaves_the_prompt_cached(server, model):
    messages = [user(text("naming", 300))]
    fields = {"model": model} | AT_ONCE
    # On the loose template, `all` begins a text.
    talking, silent = ({"logit_bias": [["a", bias]]} for bias in (50, -50))
    free = chat(
        server, messages, KEY, tools=TOOLS, max_tokens=1, ignore_eos=False, **talking, **fields
    )
    named = chat(server, messages, KEY, max_tokens=200, **naming("news"), **silent, **fields)

    assert [call["function"]["name"] for call in named.message["tool_calls"]] == ["news"]
    assert (named.prompt, named.computed) == (free.prompt, 1)


def test_the_only_tool_is_called_at_once_if_it_is_named(server):
    said = ask(server, CHAT, False, **naming("clock") | {"tools": TOOLS[:1]}, **AT_ONCE)
    assert ([name for name, _ in said.calls], said.text) == (["clock"], "")


@pytest.mark.parametrize("model", ["thinker", "escaper"])
def test_a_named_call_that_is_cut_short_says_so(server, model):
    fields = {"model": model} | naming("news") | AT_ONCE
    whole = ask(server, CHAT, False, **fields)
    cut = ask(server, CHAT, False, limit=whole.generated - 25, **fields)
    assert (cut.ending, cut.text) == (("length", None), "")
    assert all(whole.calls[0][1].startswith(arguments) for _, arguments in cut.calls)


@whole_and_streamed
@pytest.mark.parametrize("path", [CHAT, MESSAGES, OLLAMA])
@pytest.mark.parametrize("prefill", ["It is", " NO \n"])
def test_a_prefill_is_not_repeated(server, path, streams, prefill):
    messages = [user("Hi"), {"role": "assistant", "content": prefill}]
    said = ask(server, path, streams, messages, **writing("NO more"))
    assert (said.text.strip(), said.thinking, said.generated) == ("NO more", "", 8)


@whole_and_streamed
@pytest.mark.parametrize("path", [CHAT, MESSAGES, OLLAMA])
def test_a_stop_string_ends_the_answer_and_not_the_thinking(server, path, streams):
    before = "Next Q: easy\n</think>\n\nQuite 4. Q:"
    said = ask(server, path, streams, stop=["never", "Q:"], **writing(before + " more" * 30))

    assert (said.thinking.strip(), said.text) == ("Next Q: easy", "Quite 4. ")
    assert said.generated == len(before)
    assert said.ending == {CHAT: ("stop", "Q:"), MESSAGES: ("stop_sequence", "Q:")}.get(path, ())


@whole_and_streamed
def test_the_start_of_a_stop_string_is_not_lost_at_the_end(server, streams):
    fields = {"stop": ["Q: é"], "logprobs": True} | writing("a Q: è Q:") | AT_ONCE
    ended = ask(server, CHAT, streams, **fields)
    cut = ask(server, CHAT, streams, limit=3, **fields)

    assert (ended.text, ended.ending, ended.generated) == ("a Q: è Q:", ("stop", None), 11)
    assert (cut.text, cut.ending, cut.generated) == ("a Q", ("length", None), 3)
    assert "".join(score["token"] for score in ended.logprobs) == ended.text


def test_each_choice_stops_by_itself(server):
    grammar = 'root ::= [ab] "x"{0,4} [XYZ] "......"'
    body = {"model": "plain", "messages": [user("Hi")], "n": 3, "grammar": grammar, "seed": 1}
    body |= {"stop": ["X", "Y"], "temperature": 100, "samplers": "t"}
    # The server has had one scope alone, so it may give several.
    reply = post(server, CHAT, body, KEY).json()
    alone = post(server, CHAT, body | {"n": 1}, KEY).json()

    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert len(texts) == 3 and not {*"XY"} & {*"".join(texts)}
    for choice, said in zip(reply["choices"], texts, strict=True):
        assert ("stopping_word" in choice) != said.endswith("Z......")
    assert reply["usage"]["completion_tokens"] == sum(len(said) + 1 for said in texts)
    assert reply["usage"]["prompt_tokens"] == alone["usage"]["prompt_tokens"]


@pytest.mark.parametrize(("model", "keys"), [("plain", ["red"]), ("thinker", ["red", "green"])])
def test_stopped_replies_keep_a_chat_warm_and_private_and_count_right(server, model, keys):
    upstream, ending = server.upstreams[model], {"grammar": 'root ::= "Yes." [a-z]{999}'}
    fields = (
        {"model": model, "stop": ["."], "max_tokens": 2000, "ignore_eos": False} | ending | AT_ONCE
    )
    before, reported = computed(upstream), 0
    histories = {(key, n): [system(text(f"warm {n}", 400))] for n in range(2) for key in keys}
    for turn in range(3):
        for (key, _), history in histories.items():
            history.append(user(text(turn, 40)))
            reply = chat(server, history, key, **fields)
            history.append(reply.message)
            reported += reply.computed
            assert (reply.text, reply.body["usage"]["completion_tokens"]) == ("Yes", 4)
            assert reply.computed < 250 if turn else reply.computed > 400
    assert computed(upstream) - before == reported


@whole_and_streamed
@pytest.mark.parametrize("path", [CHAT, RESPONSES, OLLAMA])
@pytest.mark.parametrize("runners_up", [None, 0, 3])
def test_logprobs_are_those_of_the_engine(server, path, streams, runners_up):
    asking = {"include": ["message.output_text.logprobs"], "logprobs": True}
    fields = asking | {"top_logprobs": runners_up} | writing("hey") | AT_ONCE
    theirs = ask(server, path, streams, **fields).logprobs
    ours = ask(server, path, streams, model="full", **fields).logprobs[:3]

    assert [score["token"] for score in theirs] == [*"hey"]
    assert {len(score["top_logprobs"]) for score in theirs} == {runners_up or 0}
    expected = pytest.approx([score["logprob"] for score in ours], abs=0.05)
    assert [score["logprob"] for score in theirs] == expected


def test_logprobs_come_beside_tools_and_end_at_a_stop_string(server):
    fields = {"logprobs": True} | AT_ONCE
    beside = ask(server, CHAT, True, limit=3, tools=TOOLS, **fields)
    stopped = ask(server, CHAT, False, stop=["ll"], **writing("hello"), **fields)
    assert [score["token"] for score in beside.logprobs] == [*beside.text] != []
    assert [score["token"] for score in stopped.logprobs] == [*"he"]


@pytest.mark.parametrize("runners_up", [0, 2])
def test_a_text_completion_has_openais_lists_of_logprobs(server, runners_up):
    body = {"model": "thinker", "prompt": "Hi", "logprobs": runners_up} | writing("hey")
    whole = post(server, "/v1/completions", body, KEY).json()["choices"][0]["logprobs"]
    chunks = stream(server, "/v1/completions", body, KEY)
    streamed = [chunk["choices"][0]["logprobs"] for chunk in chunks]

    assert whole["tokens"] == [t for part in streamed if part for t in part["tokens"]] == [*"hey"]
    assert [*map(len, whole["top_logprobs"])] == [runners_up] * 3


@pytest.mark.parametrize("model", ["full", "thinker"])
@pytest.mark.parametrize("samplers", ["k", ["TopK"], "top_k;temp", ["tfs_z", "top-k", "nucleus"]])
def test_a_sampler_is_known_by_any_spelling(server, model, samplers):
    def reply(**fields):
        return chat(server, [user("Hi")], KEY, model=model, top_k=1, **AT_ONCE, **fields).text

    assert reply(samplers=samplers, temperature=100) == reply()


def with_parameters(schema):
    return {"tools": [{"type": "function", "function": {"name": "t", "parameters": schema}}]}


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
UNKNOWN_TYPE = {"properties": {"k": {"type": "x"}}}
MISTAKES = [
    (CHAT, {"messages": [{"role": "critic", "content": "No"}]}),
    (CHAT, {"messages": [user([IMAGE])]}),
    (CHAT, {"messages": [user("Hi"), {"role": "assistant", "tool_calls": [{}]}, user("Hi")]}),
    (CHAT, {"tools": [{"type": "function"}]}),
    (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "absent"}}}),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}),
    (CHAT, {"json_schema": {"type": "object"}, "grammar": 'root ::= "a"'}),
    (CHAT, {"response_format": {"type": "json_object", "schema": {"type": "text"}}}),
    (CHAT, {"reasoning_format": "loud"}),
    (CHAT, {"reasoning_format": 5}),
    (CHAT, {"stop": [5]}),
    (MESSAGES, {"model": "escaper", "tools": [{"name": "t", "input_schema": UNKNOWN_TYPE}]}),
    (
        RESPONSES,
        {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": {"type": 5}}}},
    ),
    (OLLAMA, {"format": {"type": "text"}}),
    ("/apply-template", {"messages": [user([IMAGE])]}),
    ("/tokenize", {"content": [None]}),
    ("/detokenize", {"tokens": ["a"]}),
    ("/v1/completions", {"prompt": [None]}),
    ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": ["AAAA"]}}),
    (EMBEDDINGS, {"model": "encoder", "input": [None]}),
    (EMBEDDINGS, {"model": "encoder", "input": {"prompt_string": "a", "multimodal_data": ["A"]}}),
    (EMBEDDINGS, {"model": "encoder", "input": []}),
    (EMBEDDINGS, {"model": "encoder", "input": "a", "encoding_format": 5}),
    (EMBEDDINGS, {"model": "encoder", "input": "a", "dimensions": tiny_bert.WIDTH + 1}),
    (
        "/v1/messages/count_tokens",
        {"output_format": {"type": "json_schema", "schema": {"type": 5}}},
    ),
]


@whole_and_streamed
def test_a_clients_mistake_is_a_400(server, streams):
    hello = {"model": "thinker", "messages": [user("Hi")], "max_tokens": 1, "stream": streams}
    replies = [post(server, path, hello | fields, KEY) for path, fields in MISTAKES]
    assert [(n, r.text) for n, r in enumerate(replies) if r.status_code != 400] == []


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"$ref": "#/$defs/F", "$defs": {"F": {"type": "string"}}}},
        {"type": "array", "items": True},
        {"$ref": "#"},
        {"type": "string", "pattern": "^(a"},
        {"enum": []},
    ],
)
def test_a_schema_that_it_cannot_read_is_never_a_500(server, schema):
    tools = with_parameters({"type": "object", "properties": {"k": schema}, "required": ["k"]})
    for choice in ("auto", "required", {"function": {"name": "t"}}):
        body = {"messages": [user("Hi")], "max_tokens": 1, "tool_choice": choice} | tools
        assert post(server, CHAT, body | {"model": "escaper"}, KEY).status_code in (200, 400)
        assert post(server, CHAT, body | {"model": "thinker"}, KEY).status_code == 200


def embed(server, model, texts, **fields):
    response = post(server, EMBEDDINGS, {"model": model, "input": texts} | fields, KEY)
    assert response.status_code == 200, response.text
    rows = [row["embedding"] for row in response.json()["data"]]
    if fields.get("encoding_format") == "base64":
        rows = [np.frombuffer(base64.b64decode(row), "<f4") for row in rows]
    return np.array(rows), response.json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize("encoding", ["float", "base64"])
@pytest.mark.parametrize("dimensions", [None, 8])
@pytest.mark.parametrize("texts", [text(1, 900), ["b c", text(2, 600), [7, 8], [9] * 300]])
def test_embeddings_are_cut_as_on_the_engine(server, encoding, dimensions, texts):
    fields = {"encoding_format": encoding, "dimensions": dimensions, "truncation": "auto"}
    (theirs, their_tokens), (ours, our_tokens) = (
        embed(server, model, texts, **fields) for model in ("encoder", "bert")
    )
    assert theirs.shape == ours.shape and ours.shape[1] == (dimensions or tiny_bert.WIDTH)
    assert np.allclose(theirs, ours, atol=5e-3) and their_tokens == our_tokens


@pytest.mark.parametrize(("model", "limit"), [("encoder", tiny_bert.CONTEXT), ("narrow", 64)])
def test_too_long_a_text_is_refused_unless_it_may_be_cut(server, model, limit):
    body = {"model": model, "input": "a " * 900}
    error = post(server, EMBEDDINGS, body, KEY).json()["error"]

    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert post(server, "/api/embed", body, KEY).json()["prompt_eval_count"] == limit
    assert post(server, "/api/embed", body | {"truncate": False}, KEY).status_code == 400


def test_ignore_eos_does_not_abort_a_server_at_the_end_of_a_grammar(server):
    assert chat(server, [user("Hi")], KEY, model="plain", grammar='root ::= "hi"').text == "hi"
