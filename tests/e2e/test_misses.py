"""Each cause of a miss, provoked for real."""

import pytest

from bench import tools
from tests.support.servers import chat, eventually, gateway, records, system, talking, text, user


def assistant(content):
    return {"role": "assistant", "content": content}


def explained(server, messages, **fields):
    request_id = chat(server, messages, **fields).headers["X-Request-Id"]
    return eventually(lambda: [r for r in records(server) if r["id"] == request_id])[0]


def history(seed):
    roles = [system, user, assistant, user, assistant, user]
    return [role(text(f"{seed} {number}", 150)) for number, role in enumerate(roles)]


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(
        (tools.llama_source() / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    )
    with gateway("--model", models["full"], "--chat-template-file", template) as server:
        yield server


def test_first_seen_and_then_new_text(server):
    opening = history(1)[:2]
    assert explained(server, opening)["cause"] == "first_seen"
    assert (
        explained(server, [*opening, assistant("Yes"), user(text(1, 300))])["cause"] == "new_text"
    )
    assert explained(server, [opening[0], user(text(2, 300))])["cause"] == "new_text"
    assert explained(server, opening, cache_prompt=False)["cause"] == "cache_off"


def with_clock(time):
    return [system(f"It is {time}. " + text(3, 400)), user("Hello")]


def with_thinking(thought):
    return [*history(4)[:2], assistant(thought + text(4, 300)), user("More")]


@pytest.mark.parametrize(
    ("before", "after", "changed", "reason"),
    [
        (with_clock("9:59"), with_clock("10:01"), "messages[0] (system)", "digits_changed"),
        (
            with_thinking("<think>Hm</think>"),
            with_thinking(""),
            "messages[2] (assistant)",
            "thinking_removed",
        ),
        (history(5), history(5)[:1] + history(5)[3:], "messages[1] (user)", "oldest_dropped"),
        (history(6), [system("Be brief"), *history(6)[1:]], "messages[0] (system)", "edited"),
        (
            history(7),
            [*history(7)[:2], assistant("No"), *history(7)[3:]],
            "messages[2] (assistant)",
            "edited",
        ),
    ],
)
def test_a_divergence_names_the_message_and_the_reason(server, before, after, changed, reason):
    chat(server, before)
    record = explained(server, after)

    assert (record["cause"], record["changed"], record["reason"]) == ("diverged", changed, reason)
    assert record["lost_tokens"] > 200 and record["lost_seconds"] > 0
    assert server.metric("warmslot_misses_total", cause="diverged", reason=reason) > 0


def test_reordered_tools(server):
    listed = [
        {"type": "function", "function": {"name": n, "description": text(n, 99)}} for n in "ab"
    ]
    chat(server, history(8), tools=listed)
    record = explained(server, history(8), tools=listed[::-1])
    assert (record["changed"], record["reason"]) == ("tools", "tools_reordered")


def test_evicted(models):
    no_tiers = ("--cache-ram", 0, "--cache-disk", 0)
    with gateway("--model", models["full"], "--kv-tokens", 1200, *no_tiers) as server:
        chat(server, history(9))
        chat(server, history(10))
        assert explained(server, history(9))["cause"] == "evicted"


def test_no_checkpoint(models):
    with gateway("--model", models["hybrid"]) as server:
        chat(server, [user(text(11, 500) + "A")])
        record = explained(server, [user(text(11, 500) + "B")])
    assert (record["cause"], record["lost_tokens"]) == ("no_checkpoint", 507)


def test_placed_elsewhere_for_load(models):
    with gateway(
        "--model", models["full"], "--workers", 2, "--slots", 1, "--cache-disk", 0
    ) as server:
        home = chat(server, history(12)).backend
        with talking(server, messages=history(12), n=4):
            record = explained(server, history(12))
    assert record["cause"] == "placed_elsewhere" and record["backend"] != home
