"""The official SDKs against a gateway, in front of the engine and of a real llama-server."""

from contextlib import ExitStack, closing
from itertools import permutations

import openai
import pytest

from bench.tools import llama_source
from tests.gateway.dialects import sdks
from tests.support import servers
from tests.support.servers import eventually, system, text, user

KEY = "a-key-for-the-sdk-tests"
CONTEXT = 16384
BILLING = "x-anthropic-billing-header: cc_version=2.1.177.{0}; cc_entrypoint=cli; cch={0};"


@pytest.fixture(scope="module", params=["engine", "llama-server"])
def gateway(request, models):
    template = llama_source() / "models" / "templates" / "meta-llama-Llama-3.1-8B-Instruct.jinja"
    flags = ["--ctx-size", CONTEXT, "--chat-template-file", template]
    with ExitStack() as stack:
        if request.param == "engine":
            backend = ["--model", models["full"], *flags]
        else:
            upstream = servers.llama_server(models["full"], "--jinja", "--parallel", 1, *flags)
            backend = ["--upstream", stack.enter_context(upstream).url]
        yield stack.enter_context(servers.gateway("--api-key", KEY, *backend))


@pytest.fixture(scope="module")
def users(gateway):
    """One of each SDK. A client takes a while to make, since it loads the root certificates."""
    with ExitStack() as stack:
        made = {kind: kind(gateway.url, KEY) for kind in sdks.SDKS}
        for each in made.values():
            stack.enter_context(each.client)
        yield made


@pytest.fixture(params=sdks.SDKS)
def sdk(request, users):
    return users[request.param]


@pytest.fixture
def opening(request):
    """A conversation that no other test has begun."""
    return [system(text(request.node.name, 300)), user("Where is it snowing?")]


def cached_tokens(gateway):
    return gateway.metric("warmslot_cached_tokens_total", KEY)


def test_a_chat_gives_the_answer_of_the_plain_api(gateway, sdk, opening):
    expected = servers.chat(gateway, opening, KEY, max_tokens=sdks.LIMIT)
    answer = sdk.ask(opening)
    assert len(answer.text) >= sdks.LIMIT - 1
    assert (answer.text, answer.prompt_tokens) == (expected.text, expected.prompt)


def test_the_streaming_helper_adds_up_to_the_whole_answer(sdk, opening):
    whole = sdk.ask(opening)
    *pieces, streamed = sdk.stream(opening)
    assert len(pieces) > 2
    assert "".join(pieces) == streamed.text == whole.text
    assert streamed.prompt_tokens == whole.prompt_tokens
    assert streamed.cached_tokens in (whole.prompt_tokens - 1, None)


def test_a_tool_is_called_and_its_result_continues_the_cached_conversation(gateway, sdk, opening):
    before = cached_tokens(gateway)
    name, arguments, first, second = sdk.tool_loop(opening)
    assert (name, arguments["city"]) in (("weather", "Oslo"), ("weather", "Lima"))
    assert second.text
    assert second.prompt_tokens > first.prompt_tokens + len(sdks.FORECAST)
    assert cached_tokens(gateway) - before >= first.prompt_tokens


def test_json_output_parses_into_the_model(sdk, opening):
    assert isinstance(sdk.place(opening), sdks.Place)


def test_a_wrong_key_raises_the_sdks_own_error(gateway, sdk, opening):
    stranger = type(sdk)(gateway.url, "wrong")
    with stranger.client, pytest.raises(sdk.error, match="key") as caught:
        stranger.ask(opening)
    assert caught.value.status_code == 401


@pytest.mark.parametrize("way", ["ask", "stream"])
def test_too_long_a_prompt_is_refused_in_the_words_that_clients_know(sdk, opening, way):
    with pytest.raises(sdk.error, match=sdk.overflow.format(CONTEXT)) as caught:
        list(getattr(sdk, way)([*opening[:1], user(text(1, CONTEXT))]))
    assert caught.value.status_code == 400


def test_closing_a_stream_stops_the_backend(gateway, sdk, opening):
    def cancelled():
        return [record for record in servers.records(gateway) if record["status"] == 499]

    def is_busy():
        slots = servers.http.get(f"{gateway.url}/slots", headers={"x-api-key": KEY}).json()
        return any(slot["is_processing"] for slot in slots)

    before = len(cancelled())
    with closing(sdk.stream(opening, CONTEXT - 1000)) as stream:
        next(stream)
        assert is_busy()
    eventually(lambda: len(cancelled()) == before + 1 and not is_busy())


@pytest.mark.parametrize(("begins", "goes_on"), [*permutations(sdks.SDKS, 2)])
def test_a_conversation_begun_in_one_dialect_is_warm_in_another(
    gateway, users, opening, begins, goes_on
):
    first = users[begins].ask(opening)
    before = cached_tokens(gateway)
    second = users[goes_on].ask(
        [*opening, {"role": "assistant", "content": first.text}, user("Why?")]
    )
    reused = cached_tokens(gateway) - before
    assert reused >= first.prompt_tokens
    assert second.cached_tokens in (reused, None)


def test_conversations_that_differ_in_the_billing_block_share_their_system_prompt(users, opening):
    def ask(stamp, question):
        blocks = [BILLING.format(stamp), opening[0]["content"]]
        return users[sdks.Anthropic].ask(
            [system([{"type": "text", "text": b} for b in blocks]), user(question)]
        )

    first, second = ask("a1f", "One?"), ask("09c", "Two?")
    assert first.cached_tokens < len(opening[0]["content"]) < second.cached_tokens


def test_token_counts_equal_the_prompts_that_are_computed(users, opening):
    claude, gpt = users[sdks.Anthropic], users[sdks.Responses]
    counts = [
        claude.client.messages.count_tokens(
            model="tiny", system=opening[0]["content"], messages=opening[1:]
        ),
        gpt.client.responses.input_tokens.count(model="tiny", input=opening),
    ]
    assert {count.input_tokens for count in counts} == {claude.ask(opening).prompt_tokens}


def test_anthropics_first_event_counts_the_prompt(users, opening):
    claude = users[sdks.Anthropic]
    with claude.client.messages.stream(**claude.fields(opening)) as stream:
        usage = next(iter(stream)).message.usage.model_copy()
        answer = claude.answer(stream.get_final_message())
    assert usage.input_tokens + usage.cache_read_input_tokens == answer.prompt_tokens


def test_a_stop_sequence_ends_the_reply_and_is_named(users, opening):
    claude = users[sdks.Anthropic]
    whole = claude.ask(opening).text
    stop = whole.strip()[-3:]
    message = claude.client.messages.create(**claude.fields(opening), stop_sequences=[stop])
    assert claude.answer(message).text == whole.partition(stop)[0]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)


def test_a_response_is_continued_retrieved_and_deleted(users, opening):
    gpt = users[sdks.Responses]
    responses, question = gpt.client.responses, user("And tomorrow?")
    first = responses.create(**gpt.fields(opening))
    second = responses.create(**gpt.fields([question]), previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    whole = gpt.ask([*opening, *first.output, question])
    assert whole.prompt_tokens == second.usage.input_tokens == whole.cached_tokens + 1
    assert responses.retrieve(second.id) == second

    responses.delete(first.id)
    with pytest.raises(openai.BadRequestError, match="Send the whole conversation") as caught:
        responses.create(**gpt.fields([question]), previous_response_id=second.id)
    assert caught.value.code == "previous_response_not_found"


def test_ollama_finds_loads_and_prompts_a_model(gateway, users, opening):
    client = users[sdks.Ollama].client
    (listed,) = client.list().models
    assert listed.model == client.ps().models[0].model == "full:latest"
    assert "tools" in client.show(listed.model).capabilities
    assert client.generate(listed.model).done_reason == "load"

    options, prompt = {"num_predict": 4}, opening[0]["content"]
    templated = client.generate(listed.model, prompt, options=options)
    raw = client.generate(listed.model, prompt, options=options, raw=True)
    assert (raw.done_reason, raw.eval_count, len(raw.response)) == ("length", 4, 4)
    assert len(prompt) + 1 == raw.prompt_eval_count < templated.prompt_eval_count
    body = {"prompt": prompt, "options": options, "raw": True, "stream": False}
    again = servers.post(gateway, "/api/generate", body, KEY).json()
    assert again["prompt_eval_cached_count"] == len(prompt)


def test_ollamas_embeddings_equal_openais(models):
    with (
        servers.llama_server(
            models["full"], "--embeddings", "--pooling", "mean", "-c", 256
        ) as upstream,
        servers.gateway("--upstream", upstream.url) as gateway,
        sdks.Ollama(gateway.url, KEY).client as client,
    ):
        rows = servers.post(gateway, "/v1/embeddings", {"input": ["one", "two"]}).json()["data"]
        older = client.embeddings("full", "one").embedding
        first, second = client.embed("full", ["one", "two"]).embeddings
        for vector, row in [(first, 0), (second, 1), (older, 0)]:
            assert vector == pytest.approx(rows[row]["embedding"], abs=1e-3)
