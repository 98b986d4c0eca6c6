"""The promise: whatever the cache did, the model sees exactly the prompt."""

import random

import pytest

from engine.llama.context import Context
from tests.support.rig import MIB, letters
from tests.support.traffic import TOLERANCE, play

TIERS = {
    "pool alone": {},
    "roomy tiers": {"cache_ram": 64 * MIB, "cache_disk": 64 * MIB},
    "tight tiers": {"cache_ram": MIB // 2, "cache_disk": 2 * MIB},
}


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
