"""A full pool and a full RAM tier, against an ideal LRU cache of their joint size."""

import random
from collections import Counter

from tests.support.ideal_lru import IdealLru
from tests.support.rig import TURN_END, letters

SYSTEM_TOKENS = 151


class Contest:
    """RAM has the bytes of `ram` tokens and `states` states. The pool counts with one state."""

    def __init__(self, start, kind, pool, ram, states=0):
        footprint = start(kind).worker.footprint
        cell, state = footprint.cell_bytes, footprint.state_bytes
        budget = int(ram * cell + states * state)
        self.rig = start(kind, ctx=pool, kv_tokens=pool, cache_ram=budget)
        self.ideal = IdealLru(budget + pool * cell + state, cell, state, {SYSTEM_TOKENS})
        self.cached = Counter()

    def ask(self, prompt):
        request, ram = self.rig.run(prompt, n_predict=4), self.rig.stores["ram"]
        assert sum(map(len, ram._blobs.values())) <= ram.budget
        ideal = self.ideal.serve(prompt, request.tokens[:-1])
        self.cached.update(ours=request.usage.cached, ideal=ideal)
        return request.tokens

    def take_turns(self, chats, length, rounds):
        """Each chat ends with `length` tokens."""
        chance = random.Random(1)
        histories = [letters(chance, length - 16 * rounds) for _ in range(chats)]
        for _ in range(rounds):
            histories = [self.ask([*old, TURN_END, *letters(chance, 11)]) for old in histories]


def test_two_chats_alternate_in_a_pool_for_one_and_ram_for_little_more(start, kind):
    contest = Contest(start, kind, pool=960, ram=1.2 * 960, states=1.2)
    contest.take_turns(chats=2, length=960, rounds=3)
    assert contest.cached["ours"] == contest.cached["ideal"] > 3600


def test_ten_chats_take_turns_with_room_for_ten(start, kind):
    """With 4% to spare, for the bytes that llama.cpp and the catalog add to each block."""
    contest = Contest(start, kind, pool=960, ram=10.4 * 560 - 960, states=9)
    contest.take_turns(chats=10, length=560, rounds=4)
    assert contest.cached["ours"] == contest.cached["ideal"] > 15_000


def test_chats_come_and_go_on_two_system_prompts(start, kind):
    contest, chance, chats = Contest(start, kind, pool=2048, ram=5000), random.Random(1), []
    systems = [[*letters(chance, SYSTEM_TOKENS - 1), TURN_END] for _ in range(2)]
    for _ in range(80):
        if not chats or chance.random() < 0.2:
            prompt = chance.choice(systems) + letters(chance, chance.randrange(200, 1200))
        else:
            history = chats.pop(min(len(chats) - 1, int(chance.expovariate(1 / 4))))
            prompt = [*history, TURN_END, *letters(chance, chance.randrange(5, 60))]
        if len(history := contest.ask(prompt)) < 1900:
            chats.insert(0, history)

    assert contest.rig.stores["ram"].evictions > 50
    assert contest.cached["ours"] >= 0.95 * contest.cached["ideal"]
