import pytest

from gateway.request import rewrites, trimming
from gateway.request.calls import CHAT, Call
from gateway.request.conversation import text_of
from gateway.request.template_rules import SYSTEM_REPAIRS, TemplateRules

BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=09c3e;"


def chat(*turns):
    return Call(CHAT, {"messages": [{"role": role, "content": text} for role, text in turns]})


def turns_of(call):
    return [(message["role"], text_of(message["content"])) for message in call.body["messages"]]


@pytest.mark.parametrize(
    "content",
    [f"{BILLING}\nBe brief", [{"type": "text", "text": text} for text in (BILLING, "Be brief")]],
)
def test_only_the_billing_block_is_dropped(content):
    call = rewrites.drop_billing_header(chat(("system", content), ("user", BILLING)))
    assert turns_of(call) == [("system", "Be brief"), ("user", BILLING)]
    assert call.rewrites == ("billing_header",)


def test_late_system_messages_stay_in_place_and_roles_still_alternate():
    roles = ["system", "developer", "user", "assistant", "system", "user", "system"]
    rules = TemplateRules(repairs=SYSTEM_REPAIRS)
    call = rewrites.fit_to_template(chat(*zip(roles, "abcdefg", strict=True)), rules)
    assert turns_of(call) == [
        ("system", "a\nb"),
        ("user", "c"),
        ("assistant", "d"),
        ("user", "e\nf\ng"),
    ]


async def test_trimming_never_parts_a_tool_call_from_its_result():
    async def count(body):
        return sum(len(message["content"]) for message in body["messages"])

    step = [("user", "u" * 90), ("assistant", "call"), ("user", "hurry"), ("tool", "t" * 90)]
    for steps in range(6, 30):
        call = await trimming.trim(chat(("system", "rules"), *step * steps), 1000, count)
        kept = turns_of(call)
        assert kept == [("system", "rules"), *step * (len(kept) // 4)]
        assert 0 < await count(call.body) <= 1000 and call.dropped_messages == 4 * steps + 1 - len(
            kept
        )
