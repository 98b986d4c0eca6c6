"""The scheduler with no model: a stand-in carries out its plans on lists of tokens."""

from collections import defaultdict
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.cache.operations import Restored, Save, Share, Truncate
from engine.cache.pool import Pool
from engine.cache.prefixes import PrefixCache
from engine.cache.stores.ram import RamStore
from engine.cache.tiers import Tiers
from engine.protocol.adapters import Scaled
from engine.protocol.blocks import root_hash
from engine.protocol.errors import RequestError
from engine.protocol.tokens import as_tokens
from engine.scheduler.batching import Batcher, Limits
from engine.scheduler.job import Job
from engine.scheduler.plan import Results, Sampled
from engine.scheduler.reports import Finished, Piece
from engine.scheduler.scheduler import Scheduler, Totals
from engine.speculation.proposer import Proposer


def next_token(tokens):
    """It depends on every token so far, and repeats itself enough for drafts to be tried."""
    return sum(n * token for n, token in enumerate(tokens)) % 3


class StandIn:
    def __init__(
        self, slots=4, cells=2048, *, is_stateful=False, on_gpu=False, drafts=False, seconds=0.01
    ):
        self.seconds = seconds
        self.tiers, self.totals = Tiers([RamStore(2**24, lambda _: None)]), Totals()
        cache = PrefixCache(Pool(slots, cells), self.tiers, lambda _: None, is_stateful=is_stateful)
        proposer = Proposer(on_gpu=on_gpu) if drafts else None
        self.scheduler = Scheduler(cache, Limits(cells, 512, on_gpu), self.totals, proposer)
        self.slots, self.reports = defaultdict(list), defaultdict(list)

    def add(self, prompt, max_tokens=2, **fields):
        job = Job(root_hash("model", ""), as_tokens(prompt), max_tokens, **fields)
        self.scheduler.add(job)
        return job

    def step(self, results=None):
        plan = self.scheduler.schedule(now=0)
        for operation in plan.operations:
            self.apply(operation)
        results = results or Results(
            [self.restore(restore) for _, restore in plan.restores],
            [self.compute(run) for _, run in plan.batch],
            seconds=self.seconds,
        )
        for job, report in [*plan.reports, *self.scheduler.update(plan, results, now=0)]:
            self.reports[job].append(report)
        return plan

    def drain(self):
        plans = []
        while self.scheduler.is_busy:
            plans.append(self.step())
            assert len(plans) < 5000
        return plans

    def apply(self, operation):
        match operation:
            case Share(source, target, length):
                assert not self.slots[target]
                self.slots[target] = self.slots[source][:length]
            case Truncate(slot, length):
                del self.slots[slot][length:]
            case Save(slot, tokens, chosen, claim):
                assert self.slots[slot] == tokens.tolist()
                self.tiers.store(chosen, lambda entry: entry.content or b".", claim)

    def restore(self, restore):
        """Two blocks at a time, as if the time then ran out."""
        held = self.slots[restore.slot]
        assert len(held) == restore.start
        for entry, end in restore.blocks[:2]:
            held += entry.tokens[len(held) - entry.start : end - entry.start].tolist()
        is_complete = restore.is_whole and len(restore.blocks) <= 2
        return Restored(["ram"] * len(restore.blocks[:2]), is_complete=is_complete)

    def compute(self, run):
        held, pieces = self.slots[run.sequence], []
        assert len(held) == run.start
        held += run.tokens.tolist()
        for end in range(len(held) - run.outputs + 1, len(held) + 1):
            pieces.append(Piece(next_token(held[:end]), "", None))
            if held[end : end + 1] != [pieces[-1].token]:
                break
        return Sampled(pieces)

    def reply(self, job):
        return [report.token for report in self.reports[job] if isinstance(report, Piece)]


def uncached_reply(prompt, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def jobs_in(plan):
    return [job for job, _ in plan.batch]


REQUEST = st.tuples(st.integers(0, 2), st.integers(1, 300), st.integers(0, 90), st.integers(0, 4))


@settings(max_examples=60)
@given(st.lists(REQUEST, min_size=1, max_size=12), st.booleans(), st.booleans())
def test_every_reply_is_that_of_its_own_prompt_in_a_crowded_pool(requests, is_stateful, on_gpu):
    engine = StandIn(3, 400, is_stateful=is_stateful, on_gpu=on_gpu, drafts=True)
    jobs = []
    for family, length, max_tokens, steps in requests:
        jobs.append(engine.add([(n * n + family) % 7 for n in range(length)], max_tokens))
        for _ in range(steps):
            engine.step()
            assert engine.scheduler.pool.used_cells <= 400
    engine.drain()

    for job in jobs:
        assert engine.reply(job) == uncached_reply(job.prompt.tolist(), job.max_tokens)
        assert [type(report) for report in engine.reports[job]].count(Finished) == 1
    assert all(engine.slots[s.id] == s.tokens.tolist() for s in engine.scheduler.pool.slots)


@settings(max_examples=15)
@given(st.lists(REQUEST, min_size=4, max_size=12), st.booleans(), st.booleans())
def test_users_who_preempt_each_other_all_get_their_own_replies(requests, is_stateful, on_gpu):
    engine, jobs = StandIn(3, 600, is_stateful=is_stateful, on_gpu=on_gpu, drafts=True), []
    for user, length, max_tokens, steps in requests:
        prompt = [(n * n + length % 2) % 7 for n in range(length)]
        jobs.append(engine.add(prompt, 3 * max_tokens, user=str(user)))
        for _ in range(steps):
            engine.step()
    engine.drain()
    for job in jobs:
        assert engine.reply(job) == uncached_reply(job.prompt.tolist(), job.max_tokens)


def test_a_reply_s_first_tokens_are_drafted_behind_its_prompt():
    engine = StandIn(drafts=True)
    engine.add(range(1000), max_tokens=20)
    engine.drain()  # which measures how much cheaper a token is in a prompt than in a reply
    job = engine.add([0] * 100, max_tokens=20)
    [(_, run)] = engine.step().batch
    assert len(run.tokens) > 100 and job.stats.computed <= 100
    assert engine.reply(job) == [0] * run.outputs


def test_a_follower_waits_for_the_prefix_that_a_leader_is_computing():
    engine = StandIn()
    leader, follower = (engine.add([*range(300), last]) for last in (1, 2))
    assert jobs_in(engine.step()) == [leader]
    engine.drain()
    assert (leader.stats.computed, follower.stats.computed) == (301, 1)


def test_replies_and_prompts_take_turns_on_a_cpu_and_share_a_batch_on_a_gpu():
    def batches(on_gpu):
        engine = StandIn(on_gpu=on_gpu)
        names = {engine.add([1, 2], 100): "reply"}
        engine.step()
        names[engine.add(range(5, 1900))] = "prompt"
        return [[names[job] for job in jobs_in(engine.step())] for _ in range(4)]

    assert batches(on_gpu=False) == [["reply"], ["prompt"]] * 2
    assert batches(on_gpu=True) == [["reply", "prompt"]] * 4


@pytest.mark.parametrize(("users", "tokens"), [("aa", 256), ("ba", 64)])
def test_a_long_prompt_takes_shorter_steps_while_another_user_is_about(users, tokens):
    engine = StandIn()
    batcher = Batcher(engine.scheduler.pool, Limits(context=2048, batch=512), None)
    for user in users:
        job = engine.add([ord(user)] * 1000, user=user)
        job.slot = engine.scheduler.pool.slots[0]
        batcher.observe([(job, job.run(256))], seconds=1.0)

    [(_, run)] = batcher.prefills([job], [])
    assert tokens <= len(run.tokens) + 64 and len(run.tokens) < tokens + 64


def adapted(engine, scale, length, max_tokens):
    return engine.add([scale] * length, max_tokens, adapters=(Scaled("file", scale),))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_sets_of_adapters_never_share_a_batch_and_get_equal_turns(on_gpu):
    engine = StandIn(8, on_gpu=on_gpu)
    jobs = [adapted(engine, scale, 5, 200) for scale in (1, 1, 1, 2, 3)]
    sets = [{job.adapters for job in jobs_in(engine.step())} for _ in range(300)]

    assert {len(one) for one in sets} == {1}
    assert all(80 <= len(engine.reply(job)) <= 115 for job in jobs)
    assert sum(one != other for one, other in pairwise(sets)) < 30


def test_a_stream_of_new_sets_of_adapters_starves_no_one():
    engine = StandIn(8)
    patient = adapted(engine, 1, 5, 100)
    for scale in range(2, 400):
        if len(engine.scheduler.running) < 3:
            adapted(engine, scale, 5, 10)
        engine.step()

    assert len(engine.reply(patient)) == 100


def test_slow_batches_shorten_a_turn_but_leave_room_for_its_prompts_and_its_replies():
    engine = StandIn(8, 20_000, seconds=5.0)
    talkers = [adapted(engine, scale, 5, 1000) for scale in (1, 2)]
    readers = [adapted(engine, scale + 2, 3000, 1) for scale in (1, 2)]
    for talker, reader in zip(talkers, readers, strict=True):
        reader.adapters = talker.adapters
    for _ in range(16):
        engine.step()

    assert all(engine.reply(job) for job in talkers)
    assert all(job.stats.computed for job in readers)


def test_a_conversation_is_found_in_the_tiers_though_its_eviction_was_only_just_planned():
    engine, history = StandIn(slots=2), list(range(200))
    for prompt in (history, [9, 9]):
        engine.add(prompt, 0)
        engine.drain()
    engine.add([8])
    returning = engine.add([*history, 5, 5])
    engine.drain()
    assert (returning.stats.reused["ram"], returning.stats.computed) == (200, 2)


def test_a_slot_is_saved_before_it_is_cleared():
    engine = StandIn(slots=1)
    engine.add(range(100))
    engine.drain()
    engine.add([7, 7])
    assert [type(operation) for operation in engine.step().operations] == [Save, Truncate]


def test_the_newest_job_is_preempted_and_resumes_without_computing_again():
    engine = StandIn(cells=300)
    jobs = [engine.add([first] * 60, 200) for first in (1, 2)]
    while not engine.totals.pauses:
        engine.step()
    assert engine.scheduler.waiting == jobs[1:]
    engine.drain()
    assert [len(engine.reply(job)) for job in jobs] == [200, 200]
    assert [job.stats.computed for job in jobs] == [60, 60]


def test_background_work_gives_way_at_once_and_goes_on_afterwards():
    engine = StandIn()
    background = engine.add(range(1000), 0, is_background=True)
    engine.step()
    urgent = engine.add([5, 5])
    turns = [job for plan in engine.drain() for job in jobs_in(plan)]
    assert turns[:2] == [urgent, urgent] and set(turns[2:]) == {background}
    assert engine.totals.precomputed == 1000


def test_a_failed_batch_fails_its_own_jobs_and_leaves_nothing_in_their_slots():
    engine, error = StandIn(), RequestError("no memory", status=500)
    failed = engine.add(range(1000))
    engine.step()
    engine.step(Results(failure=error))
    again = engine.add(range(1000))
    engine.drain()
    assert engine.reports[failed][-1] is error
    assert again.stats.computed == 1000
