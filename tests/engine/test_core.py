import random
import sys
from collections import defaultdict

from engine.cache.pool import Slot
from engine.scheduler.job import Job, JobStats
from tests.support.rig import letters

CHANCE = random.Random(0)


def test_one_conversation_may_fill_the_context_however_many_slots_there_are(start):
    request = start(ctx=1024, kv_tokens=1024, slots=32).run(letters(CHANCE, 1000), n_predict=-1)
    assert (len(request.tokens), request.finished.ending) == (1024, "limit")


def test_a_short_prompt_passes_a_long_one_and_replies_go_on_meanwhile(start):
    rig = start(draft=False)
    reader = rig.submit(letters(CHANCE, 10), n_predict=1000, stream=True)
    long = rig.submit(letters(CHANCE, 2000))
    rig.core.step()
    rig.core.step()
    short = rig.submit(letters(CHANCE, 20), n_predict=1)
    while not short.finished:
        rig.core.step()
    assert not long.pieces

    while not long.pieces:
        before = len(reader.pieces)
        rig.core.step()  # on a CPU, replies and prompts take turns
        rig.core.step()
        assert len(reader.pieces) == before + 1


def test_endless_short_prompts_do_not_starve_a_long_one(start):
    rig = start()
    long, passed = rig.submit(letters(CHANCE, 1500)), 0
    while not long.finished:
        while len(rig.core.scheduler.waiting) < 4:
            rig.submit(letters(CHANCE, 200), n_predict=1)
            passed += 1
        rig.core.step()
    assert 5 < passed < 100


def test_a_full_pool_evicts_idle_slots_and_then_makes_requests_wait(start):
    rig = start(ctx=512, kv_tokens=512)
    rig.run(letters(CHANCE, 400))
    first, second = (rig.submit(letters(CHANCE, 300), n_predict=20) for _ in range(2))
    while not first.finished:
        assert second.job.started is None
        rig.core.step()
    rig.drain()

    assert second.finished
    assert rig.worker.totals.pauses == 0


def test_replies_that_outgrow_the_pool_are_paused_and_resumed(start, kind):
    rig = start(kind, ctx=512, kv_tokens=512)
    fields = {"n_predict": 300, "n_probs": 3, "temperature": 1}
    requests = [rig.submit(letters(CHANCE, 60), seed=seed, **fields) for seed in range(3)]
    rig.drain()

    assert rig.worker.totals.pauses > 0
    assert [len(request.pieces) for request in requests] == [300] * 3
    assert max(map(rig.worst_error, requests)) < 0.005


def test_with_truncation_a_reply_goes_on_past_the_context_and_keeps_its_prefix(start, kind):
    rig, prompt = start(kind, ctx=256), letters(CHANCE, 100)
    request = rig.run(prompt, n_predict=600, truncation="auto", n_keep=50)

    assert (len(request.pieces), request.usage.truncated) == (600, True)
    assert request.job.tokens[:51].tolist() == prompt[:51]
    assert request.job.tokens[-50:].tolist() == request.tokens[-50:]


def test_drafting_changes_no_token_even_when_sampling(start):
    prompt = letters(CHANCE, 30) * 6
    fields = {
        "n_predict": 300,
        "temperature": 1,
        "seed": 5,
        "logit_bias": [[prompt[0], 6]],
        "min_p": 0,
    }
    drafted, plain = (start(draft=draft).run(prompt, **fields) for draft in (True, False))

    assert drafted.usage.accepted > 0 == plain.usage.drafted
    assert drafted.tokens == plain.tokens
    assert len(set(plain.tokens[180:])) > 1


def test_drafting_backs_off_where_guesses_fail(start):
    noise = {"temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1}
    request = start().run(letters(CHANCE, 500), n_predict=1000, **noise)
    assert request.usage.drafted < 200


def test_only_the_scheduler_changes_a_job_and_only_the_pool_a_slot(start, kind, monkeypatch):
    writers = defaultdict(set)

    def note_writer(record, name, value):
        if (frame := sys._getframe(1)).f_code.co_name not in ("__init__", "__post_init__"):
            writers[type(record)].add(frame.f_globals["__name__"])
        object.__setattr__(record, name, value)

    for record in (Job, JobStats, Slot):
        monkeypatch.setattr(record, "__setattr__", note_writer)
    rig = start(kind, ctx=256, kv_tokens=400, cache_ram=2**24)
    prompts = [letters(CHANCE, 100) for _ in range(3)]
    for prompt in prompts * 2:
        rig.submit(prompt, n_predict=200, truncation="auto", pins_slot=True)
    rig.cancel(rig.submit(prompts[0]))
    rig.drain()

    assert rig.worker.totals.pauses > 0
    assert writers[Job] == writers[JobStats] == {"engine.scheduler.scheduler"}
    assert writers[Slot] == {"engine.cache.pool"}
