"""Beside each heavy request, another user's is served within a bounded number of steps."""

import random
import string
import threading
import time

import psutil
import pytest

from engine.chat.constraints import Constraint
from engine.sampling import desk
from engine.sampling.reply import Reply
from engine.scheduler.shares import SHORTEST_TURN
from tests.support.rig import Request, letters

CHANCE = random.Random(0)
WORDS = (f'"{"".join(CHANCE.choices(string.ascii_lowercase, k=8))}"' for _ in range(15_000))
WORD_LIST = f'root ::= (w " ")+\nw ::= {" | ".join(WORDS)}'
AMBIGUOUS = 'root ::= (w " "?){1,100} "."\nw ::= [a-zA-Z]{1,19}'
DIGITS = "root ::= [0-9]+"
SCORED = {"n_probs": 3, "temperature": 1, "seed": 1}


def send(rig, user, prompt, **fields):
    """As one key of a team, whose keys all have the same scope."""
    body = {"prompt": prompt, "n_predict": 4, "temperature": 0, "ignore_eos": True} | fields
    requests = []
    for task in rig.submitter.for_completion(body, "team").on_behalf_of(user).tasks:
        requests.append(Request(task.job))
        rig.core.add(task._replace(report=requests[-1].receive))
    return requests


def steps_until(rig, condition, most=10_000):
    for steps in range(most):
        if condition():
            return steps
        rig.core.step()
    raise AssertionError(f"not within {most} steps")


def steps_to_serve(rig, tokens=4, **fields):
    [short] = send(rig, "other", letters(CHANCE, 20), n_predict=tokens, **fields)
    return steps_until(rig, lambda: short.finished)


def warm_up(rig, steps=20):
    for _ in range(steps):
        rig.core.step()


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@pytest.fixture
def hold(monkeypatch):
    """Makes a method wait, for the objects that `applies` picks, until the returned event."""
    released = threading.Event()

    def hold(kind, name, applies=lambda _: True):
        original = getattr(kind, name)

        def held(self, *arguments):
            assert not applies(self) or released.wait(20)
            return original(self, *arguments)

        monkeypatch.setattr(kind, name, held)
        return released

    yield hold
    released.set()


def test_a_short_chat_passes_16_requests_for_128_long_replies(start):
    rig = start()
    for _ in range(16):
        send(rig, "heavy", letters(CHANCE, 30), n=128, n_predict=1000)
    warm_up(rig)
    assert len(rig.core.scheduler.running) == 8
    assert steps_to_serve(rig) <= 12


def test_a_backlog_of_prompts_gains_nothing_by_its_age(start):
    rig = start()
    backlog = send(rig, "heavy", [letters(CHANCE, 300) for _ in range(128)], n_predict=1)
    steps_until(rig, lambda: backlog[12].finished)
    [short] = send(rig, "other", letters(CHANCE, 20), n_predict=1)
    before = rig.worker.totals.computed
    assert steps_until(rig, lambda: short.finished) <= 4
    assert rig.worker.totals.computed - before < 1100


def test_cells_are_shared_and_whoever_gave_way_goes_on_with_nothing_lost(start, kind):
    rig = start(kind, ctx=1024, kv_tokens=1024, cache_ram=2**26)
    heavy = send(rig, "heavy", [letters(CHANCE, 265) for _ in range(3)], n_predict=70, **SCORED)
    steps_until(rig, lambda: all(request.pieces for request in heavy))
    [other] = send(rig, "other", letters(CHANCE, 200))
    assert steps_until(rig, lambda: other.finished) <= 16
    assert rig.worker.totals.pauses == 1
    rig.drain()
    assert [(len(r.pieces), r.usage.computed) for r in heavy] == [(70, 265)] * 3
    assert max(map(rig.worst_error, heavy)) < 0.005


def test_more_users_than_slots_take_turns(start):
    rig = start(slots=2, cache_ram=2**26, draft=False)
    talkers = [send(rig, user, letters(CHANCE, 20), n_predict=400)[0] for user in "abc"]
    warm_up(rig)
    assert steps_to_serve(rig) <= SHORTEST_TURN + 12
    rig.drain()
    assert [(len(r.pieces), r.usage.computed) for r in talkers] == [(400, 20)] * 3
    assert rig.worker.totals.pauses <= 3 * 400 // SHORTEST_TURN


def test_deterministic_requests_take_turns_by_user(start):
    rig, ended = start(), []
    loop, body = rig.worker.loop, {"prompt": "a", "n_predict": 1, "deterministic": True}

    def note(job, _):
        if job.stats.generated and job not in ended:
            ended.append(job)
        if job.user == "other" and job in ended:
            loop.stop()

    for user, n in (("heavy", 128), ("other", 1)):
        tasks = rig.submitter.for_completion(body | {"n": n}, user).tasks
        loop.submit([task._replace(report=note) for task in tasks])
    rig.is_open = False
    loop.run()
    rig.core.context.close()
    assert [job.user for job in ended] == ["heavy", "other"]


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": WORD_LIST},
        {"grammar": AMBIGUOUS},
        {"n": 32, "n_probs": 256},
        {"n": 8, "dry_multiplier": 1, "dry_penalty_last_n": -1, "samplers": ["dry"] * 32},
        {"n": 8, "stop": [f"{n}".rjust(1024, "a") for n in range(256)]},
        {"n": 8, "logit_bias": [["abc" * 10, 0.001]] * 16384},
    ],
    ids=["word list", "ambiguous", "logprobs", "dry", "stops", "biases"],
)
def test_a_stream_goes_on_beside_costly_sampling(start, fields):
    rig = start(draft=False)
    send(rig, "heavy", letters(CHANCE, 300), n_predict=400, **fields)
    warm_up(rig, 30)
    assert steps_to_serve(rig, 40) <= 50


def test_a_frozen_grammar_holds_up_neither_a_stream_nor_another_s_grammar(start):
    rig, before = start(draft=False), set(psutil.Process().children())
    [frozen] = send(rig, "heavy", "a", grammar=DIGITS, n_predict=200)
    steps_until(rig, lambda: frozen.pieces)
    [process] = set(psutil.Process().children()) - before
    process.suspend()
    try:
        warm_up(rig, 5)
        said = len(frozen.pieces)
        assert steps_to_serve(rig, 40) <= 42
        steps_to_serve(rig, 40, grammar=DIGITS)
        assert len(frozen.pieces) == said
    finally:
        process.resume()
    rig.drain()
    assert "".join(piece.text for piece in frozen.pieces).isdigit() and len(frozen.pieces) == 200


def test_a_slow_mask_holds_up_nobody_and_changes_nothing(start, hold):
    rig, prompt = start(), letters(CHANCE, 10) * 5
    fields = SCORED | {"json_schema": {"type": "string", "minLength": 99}, "n_predict": 40}
    [usual] = send(rig, "heavy", prompt, **fields)
    rig.drain()
    released = hold(Constraint, "mask")
    [slow] = send(rig, "heavy", prompt, **fields)
    assert steps_to_serve(rig, 40) <= 42
    assert not slow.pieces
    released.set()
    rig.drain()
    assert slow.tokens == usual.tokens


@pytest.mark.parametrize("tokens", [1, 10])
def test_a_reply_may_lose_its_slot_or_be_cancelled_while_it_is_sampled(start, kind, hold, tokens):
    rig, released = start(kind, slots=3), hold(Constraint, "mask")
    fields = SCORED | {"json_schema": {"type": "string", "minLength": 99}, "n_predict": tokens}
    cancelled, *heavy = send(rig, "heavy", [letters(CHANCE, 30) for _ in range(3)], **fields)
    warm_up(rig, 3)
    [other] = send(rig, "other", letters(CHANCE, 20), n_predict=50, **SCORED)
    steps_until(rig, lambda: other.pieces, 4)
    rig.cancel(cancelled)
    assert rig.core.scheduler.waiting == [heavy[-1].job]
    released.set()
    rig.drain()
    assert [len(r.pieces) for r in (cancelled, *heavy, other)] == [0, tokens, tokens, 50]
    assert max(map(rig.worst_error, [*heavy, other])) < 0.005


def test_a_mask_that_turns_slow_sends_all_its_user_s_constraints_aside(start, monkeypatch):
    rig, original, here = start(draft=False), Constraint.mask, []
    schema = {"type": "string", "minLength": 999}
    send(rig, "heavy", "a", n=4, n_predict=200, json_schema=schema)

    def mask(constraint, logits):
        if threading.current_thread() is threading.main_thread():
            here.append(burn(0.01))
        original(constraint, logits)

    monkeypatch.setattr(Constraint, "mask", mask)
    monkeypatch.setattr(desk, "FORGIVEN_PER_SECOND", 1e-9)
    rig.drain()
    assert len(here) <= 1


def test_any_sampling_that_proves_costly_leaves_the_decode_thread(start, monkeypatch):
    rig, original, threads = start(draft=False), Reply.next, []

    def costly(reply, logits):
        threads.append(threading.current_thread())
        burn(0.03)
        return original(reply, logits)

    monkeypatch.setattr(Reply, "next", costly)
    monkeypatch.setattr(desk, "FORGIVEN_PER_SECOND", 1e-9)
    replies = send(rig, "heavy", letters(CHANCE, 10), n=8, n_predict=1)
    rig.drain()
    assert all(reply.finished for reply in replies)
    assert 0 < threads.count(threading.current_thread()) <= 4
