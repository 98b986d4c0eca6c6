import random

import gguf
import pytest

from tests.support import tiny_models
from tests.support.rig import MIB, TURN_END, letters


@pytest.fixture
def tokens():
    chance = random.Random(0)
    return lambda count: letters(chance, count)


def test_a_prefix_is_reused_to_the_token_and_its_owner_keeps_everything(start, tokens):
    rig = start(slots=2)
    first = rig.run(tokens(333))
    branch = rig.run([*first.tokens[:201], TURN_END, *tokens(20)])
    follow_up = rig.run(first.tokens + tokens(10))

    assert branch.usage.cached == 201
    assert follow_up.usage.cached == len(first.tokens) - 1
    assert follow_up.usage.slot == first.usage.slot != branch.usage.slot


def test_a_busy_slot_is_shared(start, tokens):
    rig, prompt = start(), tokens(300)
    talker = rig.submit(prompt, n_predict=1500, temperature=1)
    while not talker.pieces:
        rig.core.step()
    joiner = rig.submit([*prompt, TURN_END])
    while not joiner.finished:
        rig.core.step()

    assert joiner.usage.cached == 300
    assert not talker.finished


def test_requests_that_arrive_together_compute_their_common_prefix_once(start, kind, tokens):
    rig, shared = start(kind, cache_ram=64 * MIB), tokens(900)
    requests = [rig.submit([*shared, 10 + number, *tokens(9)]) for number in range(6)]
    rig.drain()

    assert sum(request.usage.computed for request in requests) == 900 + 6 * 10


def test_scopes_share_nothing_in_any_tier(start, kind, tokens):
    rig, prompt = start(kind, cache_ram=64 * MIB, cache_disk=64 * MIB), tokens(200)
    rig.run(prompt, "red")
    assert rig.run(prompt, "from the pool").usage.cached == 0
    rig.evict_all()
    assert rig.run(prompt, "from ram").usage.cached == 0
    assert rig.run(prompt, "red").usage.reused["ram"] == 199
    rig.close()
    rig = start(kind, cache_disk=64 * MIB)
    assert rig.run(prompt, "from disk").usage.cached == 0
    assert rig.run(prompt, "red").usage.reused["disk"] == 199


def test_cache_prompt_false_computes_everything(start, tokens):
    rig, prompt = start(), tokens(100)
    rig.run(prompt)
    assert rig.run(prompt, cache_prompt=False).usage.cached == 0


def test_a_cancelled_prefill_stays_cached(start, kind, tokens):
    rig, prompt = start(kind), tokens(1900)
    cancelled = rig.submit(prompt)
    rig.core.step()
    rig.cancel(cancelled)
    rig.core.step()

    assert not any(slot.is_busy for slot in rig.pool.slots)
    assert rig.run(prompt).usage.cached == cancelled.usage.computed > 0


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_stateful_models_resume_at_message_boundaries_and_seen_divergences(start, kind, tokens):
    rig = start(kind, cache_ram=64 * MIB)
    system, document = tokens(200), tokens(300)
    rig.run([*system, TURN_END, *document, *tokens(100)])
    second = rig.run([*system, TURN_END, *document, 7, *tokens(100)])
    third = rig.run([*system, TURN_END, *document, 8, *tokens(100)])

    assert (second.usage.cached, second.usage.known) == (200, 501)
    assert third.usage.cached == 501


def test_a_pinned_prompt_outlives_newer_ones(start, tokens):
    rig, prompt = start(ctx=512, kv_tokens=1024, slots=4), tokens(300)
    rig.submit(prompt, pins_slot=True)
    rig.drain()
    for _ in range(10):
        rig.run(tokens(300))

    assert rig.run(prompt + tokens(5)).usage.reused["pool"] >= 300


def test_every_slot_has_room_for_a_large_window(start, tokens, tmp_path, monkeypatch):
    set_window = gguf.GGUFWriter.add_sliding_window
    monkeypatch.setattr(gguf.GGUFWriter, "add_sliding_window", lambda out, _: set_window(out, 512))
    tiny_models.write("window", model := tmp_path / "wide.gguf")
    rig, shared = start(model, ctx=1024, kv_tokens=2048, slots=16, cache_ram=64 * MIB), tokens(600)
    requests = [rig.submit([*shared, 10 + number], n_predict=30, n_probs=3) for number in range(16)]
    rig.drain()

    assert all(request.finished for request in requests)
    assert max(map(rig.worst_error, requests)) < 0.005
