"""Drafting as on a GPU. The decisions are the same on any device."""

import random
from dataclasses import replace

from engine.scheduler.scheduler import Scheduler
from engine.speculation.ngrams import Draftable, Drafter, Guess
from engine.speculation.proposer import Proposer
from engine.speculation.steady import SteadyDrafts
from tests.support.rig import letters

NO_MATCH = Draftable(None, 1000, 100)
WEAK_MATCH = Draftable(Guess(10, 1), 1000, 100)
LONG_MATCH = Draftable(Guess(100, 16), 1000, 100)


def drafts_for(steps):
    """On a device where a step of more than 16 tokens is ten times as slow."""
    steady, drafts = SteadyDrafts(Drafter()), []
    for candidates in steps:
        drafts.append(steady.lengths(candidates, 500))
        size = len(candidates) + sum(drafts[-1])
        steady.costs.observe(size, 0.005 + 0.0001 * size if size <= 16 else 0.05)
    return drafts


def test_a_passing_weak_match_is_not_worth_a_new_size():
    assert not any(map(sum, drafts_for([[NO_MATCH], [WEAK_MATCH], [NO_MATCH]])))


def test_the_size_is_held_over_a_short_gap_and_given_up_after_a_long_one():
    gap, copying = [[NO_MATCH, NO_MATCH]], [[NO_MATCH, LONG_MATCH]]
    drafts = drafts_for(gap * 5 + copying * 30 + gap * 100)

    assert drafts[34][1] > 4
    assert sum(drafts[35]) == sum(drafts[34]) == 14
    assert drafts[-1] == [0, 0]


def test_filler_never_passes_the_end_of_a_reply():
    ending = [NO_MATCH._replace(most=0), NO_MATCH._replace(most=2)]
    assert drafts_for([[NO_MATCH, LONG_MATCH]] * 30 + [ending])[-1] == [0, 2]


def test_drafts_and_filler_beside_prompts_change_no_logits(start):
    rig, chance = start(), random.Random(0)
    cache, limits = rig.core.scheduler.cache, replace(rig.core.scheduler.limits, on_gpu=True)
    scheduler = Scheduler(cache, limits, rig.worker.totals, Proposer(on_gpu=True))
    rig.core = rig.worker.core(scheduler, rig.core.context)
    requests = []
    for seed in range(3):
        prompt = letters(chance, 30) * 6
        fields = {"temperature": 1, "seed": seed, "logit_bias": [[prompt[0], 6]], "min_p": 0}
        requests.append(rig.submit(prompt, n_predict=150, n_probs=3, **fields))
        for _ in range(10):
            rig.core.step()
    rig.drain()

    assert rig.worker.totals.accepted > 0
    assert [len(request.pieces) for request in requests] == [150] * 3
    assert max(map(rig.worst_error, requests)) < 0.005
