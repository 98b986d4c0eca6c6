"""The promise: whatever the cache did, the model sees exactly the prompt."""

import random

import pytest

from engine.llama.context import Context
from tests.support.rig import MIB, TURN_END, letters

TOLERANCE = 0.005  # honest noise is under 0.001 on these models, and one wrong block shows as 0.02
SMALL_POOL = {"ctx": 600, "kv_tokens": 800, "slots": 5}
TIERS = {
    "pool alone": {},
    "roomy tiers": {"cache_ram": 64 * MIB, "cache_disk": 64 * MIB},
    "tight tiers": {"cache_ram": MIB // 2, "cache_disk": 2 * MIB},
}


def next_prompt(chance, histories):
    """Continues, branches from, repeats or replaces an earlier conversation."""
    history = chance.choice(histories[-12:])
    keep = chance.choice([len(history), len(history), chance.randrange(len(history)), 0])
    added = chance.choice([0, 1, 7, 50, 64, 150]) if keep else 100
    prompt = [*history[:keep], *([TURN_END, *letters(chance, added)] if added else [])]
    return prompt if len(prompt) < 540 else prompt[: chance.randrange(1, 400)]


def play(start, kind, settings, seed, requests=70):
    chance, rig = random.Random(seed), start(kind, **SMALL_POOL, **settings)
    histories, made, running = [letters(chance, 200)], [], []
    restart_at = requests // 3
    while len(made) < requests or running:
        if len(made) < restart_at and len(running) < 7 and chance.random() < 0.4:
            prompt = next_prompt(chance, histories)
            for _ in range(chance.choice([1, 1, 1, 3])):
                length, heat = chance.choice([0, 1, 5, 30, 120]), chance.choice([0, 1])
                fields = {"n_predict": length, "temperature": heat, "seed": len(made), "n_probs": 5}
                running.append(
                    rig.submit(prompt + letters(chance, chance.choice([0, 3])), **fields)
                )
                made.append(running[-1])
        if running and chance.random() < 0.02:
            rig.cancel(chance.choice(running))
        rig.core.step()
        assert rig.pool.used_cells == rig.pool.cells(rig.pool.slots) <= rig.pool.capacity
        for request in [r for r in running if r.finished or r.error or r.is_cancelled]:
            running.remove(request)
            histories.append(request.tokens)
        if not running and len(made) >= restart_at:
            restart_at += requests // 3 + 1
            rig.close()
            rig = start(kind, **SMALL_POOL, **settings)
    return rig, made


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("tiers", TIERS)
def test_branching_concurrent_and_cancelled_conversations_match_cold_runs(start, kind, tiers, seed):
    rig, requests = play(start, kind, TIERS[tiers], seed)

    assert [request.error for request in requests if request.error] == []
    assert max(map(rig.worst_error, requests)) < TOLERANCE
    used = {tier for request in requests for tier in +request.usage.reused}
    assert used >= ({"pool", "ram", "disk"} if TIERS[tiers] else {"pool"})
    assert any(request.is_cancelled and not request.finished for request in requests)


@pytest.mark.parametrize("kind", ["window", "hybrid"])
def test_the_comparison_notices_a_checkpoint_that_was_not_loaded(start, kind, monkeypatch):
    chance, rig = random.Random(1), start(kind, cache_ram=64 * MIB)
    prompt = letters(chance, 300)
    rig.run(prompt, n_predict=400)
    rig.evict_all()
    other = rig.run(letters(chance, 299), n_predict=0)
    wrong_state = rig.core.context.export_state(other.usage.slot)
    load_state = Context.load_state
    monkeypatch.setattr(
        Context, "load_state", lambda self, to, _: load_state(self, to, wrong_state)
    )

    assert rig.worst_error(rig.run(prompt, n_probs=5)) > TOLERANCE
