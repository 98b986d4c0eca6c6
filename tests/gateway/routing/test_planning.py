import random
from collections import Counter

from bench import simulation
from engine.protocol.blocks import BlockHash
from gateway.auth.keys import User
from gateway.routing.fair_queue import FairQueue
from gateway.routing.planner import Option, choose, soonest

IDLE = Option(cached=0, restored=0, wait=0, speed=1000, running=0, churn=0)


def test_a_conversation_waits_for_its_cache_but_not_for_ever():
    def goes_home(wait):
        return choose([IDLE, IDLE._replace(cached=2000, wait=wait)], 2100, []) == 1

    assert goes_home(wait=4) and not goes_home(wait=20)


def test_a_prefix_in_demand_earns_a_second_copy():
    options = [IDLE._replace(cached=2000, wait=2), IDLE]
    assert choose(options, 2100, shared=[]) == 0
    assert choose(options, 2100, shared=[2000] * 3) == 1


def test_a_conversation_moves_only_if_that_takes_less_than_sharing_its_server():
    def moves(running, seconds):
        home = IDLE._replace(cached=2000, running=running)
        other = IDLE._replace(cached=2000, restored=2000, moving=seconds)
        return soonest([home, other], 2100, reply_tokens=500) == 1

    assert moves(running=1, seconds=0.1) and moves(running=3, seconds=0.4)
    assert not moves(running=0, seconds=0) and not moves(running=1, seconds=0.4)


def test_the_planner_nearly_matches_one_pooled_cache_with_an_even_load():
    chance, histories, trace = random.Random(1), [], []
    for number in range(1500):
        if len(histories) < 20 or chance.random() < 0.25:
            histories.append([BlockHash(bytes(16))])
        history = chance.choice(histories[-40:])
        history += [BlockHash(chance.randbytes(16)) for _ in range(chance.randint(1, 8))]
        trace.append(simulation.Request(number, 512 * len(history), 100, list(history)))
    outcomes = simulation.compare(trace, 8, total=1_000_000)

    pooled = outcomes["one pooled cache"].hit_rate
    assert outcomes["Warmslot"].hit_rate >= 0.95 * pooled > outcomes["round-robin"].hit_rate
    assert outcomes["Warmslot"].peak_load <= 1.3 < outcomes["longest match only"].peak_load


def test_shares_of_computed_tokens_follow_the_weights_and_not_the_request_sizes():
    sizes = {User("small", ""): 10, User("large", ""): 400, User("heavy", "", weight=2): 100}
    queue, served = FairQueue(lambda _: ""), Counter()
    for user in sizes:
        for _ in range(400):
            queue.add(user, user)
    while served.total() < 10_000:
        user = next(queue.in_order(1))
        assert queue.start(user, user)
        queue.charge(user, sizes[user])
        served[user.name] += sizes[user]

    assert all(abs(served[name] - 2500) <= 400 for name in ("small", "large"))
    assert abs(served["heavy"] - 5000) <= 400
