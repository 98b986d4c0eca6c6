import random
from collections import defaultdict

from engine.protocol.blocks import chain
from engine.protocol.tokens import as_tokens
from engine.server.feed import JointRam
from gateway.state.index import leading
from tests.support.rig import MIB, letters


def test_the_index_sees_all_of_a_chat_that_is_half_in_a_slot_and_half_in_ram(start):
    rig, chance = start(ctx=1024, kv_tokens=1024, cache_ram=MIB), random.Random(1)
    gone, _, split, _ = (rig.run(letters(chance, 700)) for _ in range(4))
    ram, places = JointRam("ram"), defaultdict(set)
    for event in rig.events:
        for change in ram.translate(event):
            change.apply(places[change.place])
    gone, blocks = (chain(one.job.root, as_tokens(one.tokens[:-1])) for one in (gone, split))

    assert 0 < leading(blocks, places[f"slot:{split.usage.slot}"]) < len(blocks)
    assert places["ram"] >= set(blocks)
    assert places["ram"].isdisjoint(gone)
