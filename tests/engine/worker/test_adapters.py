import random
import shutil

import pytest

from engine.protocol.blocks import root_hash
from engine.protocol.errors import RequestError, StartupError
from tests.support import tiny_models
from tests.support.rig import MIB, letters
from tests.support.traffic import TOLERANCE, play

PROMPT = letters(random.Random(1), 150)
DISK = {"cache_disk": 64 * MIB}


def asking(*scales):
    return {"lora": [{"id": n, "scale": s} for n, s in enumerate(scales) if s is not None]}


def test_crowded_traffic_with_several_sets_of_adapters_matches_cold_runs(start, adapters):
    asked = [{}, asking(1), asking(None, 0.5), {}, asking(0)]
    settings = {"lora": adapters, "cache_ram": 64 * MIB} | DISK
    rig, requests = play(start, "full", settings, seed=1, asked=asked)

    assert [request.error for request in requests if request.error] == []
    assert max(map(rig.worst_error, requests)) < TOLERANCE
    assert {tier for one in requests for tier in +one.usage.reused} == {"pool", "ram", "disk"}
    assert any(request.usage.drafted for request in requests if request.job.adapters)


def test_equal_choices_share_a_cache_however_they_are_spelled_and_others_do_not(start, adapters):
    rig = start(lora=[{"path": adapters[0], "scale": 0.1}, {"path": adapters[1], "scale": 0}])
    twice = {"lora": [{"id": 0, "scale": 5}, {"id": 1}, {"scale": 0.1, "id": 0, "path": "any"}]}
    choices = [
        [{}, {"lora": None}, asking(), asking(0.1), asking(0.10000000001, 0), twice],
        [asking(0), asking(None, -0.0), {"lora": [{"id": 0}]}],
        [asking(1, 1), asking(1.0, 1.0), {"lora": asking(1, 1)["lora"][::-1]}],
        [asking(None, 0.1)],
        [asking(-0.1)],
    ]
    answers = set()
    for first, *others in choices:
        cold = rig.run(PROMPT, n_probs=1, **first)
        answers.add(round(cold.pieces[0].logprobs.logprob, 3))

        assert cold.usage.cached == 0
        assert all(rig.run(PROMPT, **fields).usage.cached == 149 for fields in others)
    assert len(answers) == len(choices)


def test_a_cache_goes_with_the_adapter_s_content_and_not_its_name_or_id(start, adapters, tmp_path):
    def cached(files, settings=(), **fields):
        rig = start(lora=files, **DISK, **dict(settings))
        request = rig.run(PROMPT, **fields)
        rig.close()
        return request.usage.cached

    first, second = adapters
    assert (cached([]), cached([first])) == (0, 0)
    assert cached([second], {"lora_init_without_apply": True}) == 149
    assert cached([second, shutil.copy(first, tmp_path / "copy.gguf")], **asking(None, 1)) == 149
    assert cached([first, first]) == 0
    tiny_models.write_adapter(first, seed=7)
    assert cached([first]) == 0


def test_an_adapter_that_is_listed_twice_counts_twice(start, adapters):
    rig = start(lora=[adapters[0]] * 2)
    doubled, once = (rig.run(PROMPT, n_probs=1, **fields) for fields in ({}, asking(2)))

    expected = pytest.approx(once.pieces[0].logprobs.logprob, abs=TOLERANCE)
    assert doubled.pieces[0].logprobs.logprob == expected


def test_without_adapters_in_effect_a_root_is_the_model_s_own(start, adapters):
    rig = start(lora=adapters)
    assert rig.submit(PROMPT, "red", **asking(0)).job.root == root_hash(
        start().worker.identity, "red"
    )


def test_deterministic_requests_use_their_adapters(start, adapters):
    body = {"prompt": PROMPT, "deterministic": True, "seed": 1, "n_predict": 4, "n_probs": 5}
    replies = []
    for lora in (adapters, adapters[::-1]):
        rig = start(lora=lora, **DISK)
        replies.append(rig.run_in_loop(body))
        assert rig.worst_error(replies[-1]) < TOLERANCE
        rig.close()
    cold, warm = replies

    assert warm.usage.cached == 128 and warm.pieces == cold.pieces
    with pytest.raises(RequestError, match="at most 2 adapters"):
        start(lora=adapters * 2).submit(PROMPT, deterministic=True)


def test_every_choice_and_the_look_ahead_have_the_request_s_adapters(start, adapters):
    rig = start(lora=adapters)
    body = {"messages": [{"role": "user", "content": "Hello"}], "n": 2} | asking(None, 2)
    submission = rig.submitter.for_chat(body, "")
    first, second = (task.job for task in submission.tasks)
    first.tokens = rig.submitter.prompts.raw(
        [*first.prompt.tolist(), 270, 271, 272], "", add_special=False
    )
    reply = {"role": "assistant", "content": "other words"}
    ahead = rig.submitter.next_turn(body, submission.turn, reply, first, "")

    assert [scale for _, scale in first.adapters] == [2]
    assert first.adapters == second.adapters == ahead.adapters


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ([{"id": 2, "scale": 1}], "ids from 0 to 1"),
        ([{"id": -1, "scale": 1}], "ids from 0 to 1"),
        ([{"scale": 1}], "lora.0.id"),
        ([{"id": True}], "lora.0.id"),
        ([{"id": 0, "scale": "1"}], "lora.0.scale"),
        ([{"id": 0, "scale": 1e30}], "lora.0.scale"),
        ([{"id": 0}] * 2000, "at most 1024"),
        ([0], "lora.0"),
        ({"id": 0, "scale": 1}, "lora: .*list"),
    ],
)
def test_a_bad_choice_is_refused_by_name(lora, words):
    with pytest.raises(RequestError, match=words) as refusal:
        root_hash("model", "", {"lora": lora}, [("first", 1.0), ("second", 1.0)])
    assert refusal.value.status == 400


def test_a_model_without_adapters_refuses_a_choice_of_them(start):
    with pytest.raises(RequestError, match="has no adapters"):
        start().submit(PROMPT, **asking(1))


def test_an_adapter_that_cannot_be_used_stops_the_start_with_its_reason(start, models, adapters):
    cut, activated = adapters
    tiny_models.write_adapter(activated, invocation=(5, 6))
    with pytest.raises(StartupError, match="arch mismatch"):
        start("window", lora=[cut])
    cut.write_bytes(cut.read_bytes()[:-1000])
    for path, reason in [
        (cut, "incomplete"),
        (activated, "activated LoRA"),
        (models["full"], "to be 'adapter'"),
        (cut.with_name("missing.gguf"), "No such file"),
    ]:
        with pytest.raises(StartupError, match=f"{path.name}.*{reason}"):
            start(lora=[path])
