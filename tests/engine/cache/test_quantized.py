"""Warm equals cold with quantized KV, and with the values' other layout."""

import random

import pytest

from tests.support.rig import MIB, letters

Q8_0 = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}
NO_FLASH_ATTENTION = {"cache_type_k": "q8_0", "flash_attn": "off"}
# Rounding that differs with a batch's shape can tip a value to the next step of its type.
TOLERANCE = 0.01


@pytest.mark.parametrize("kv", [Q8_0, NO_FLASH_ATTENTION])
@pytest.mark.parametrize("tier", ["pool", "ram", "disk"])
def test_a_conversation_goes_on_from_each_tier_as_it_would_cold(start, kind, tier, kv):
    chance, budget = random.Random(1), {f"cache_{tier}": 64 * MIB} if tier != "pool" else {}
    rig = start(kind, draft=False, **kv, **budget)
    history = rig.run(letters(chance, 300), n_predict=20).tokens
    if tier == "ram":
        rig.evict_all()
    elif tier == "disk":
        rig.close()
        rig = start(kind, draft=False, **kv, **budget)

    request = rig.run([*history, *letters(chance, 30)], n_predict=10, n_probs=5)

    assert request.usage.reused[tier] >= 300
    assert rig.worst_error(request) < TOLERANCE
