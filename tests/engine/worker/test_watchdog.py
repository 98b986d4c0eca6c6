import pytest

from engine.worker import watchdog


class Watched:
    def __init__(self):
        self.pulse, self.used = watchdog.Pulse(), 0.0
        self.dog = watchdog.Watchdog(self.pulse, lambda: self.used, on_gpu=False)

    def step(self, looks, load):
        """The look at which a step of that length is taken for a hang, if any."""
        self.pulse.beat()
        for look in range(looks):
            self.used += load
            if self.dog.finds_it_hung():
                return look
        return None


@pytest.mark.parametrize(("load", "looks"), [(0, 30), (0.0002, 30), (1, 600)])
def test_a_thread_that_is_blocked_polls_or_spins_is_hung(load, looks):
    assert Watched().step(10_000, load) == looks


def test_a_long_step_is_no_hang_and_makes_room_for_longer_ones():
    watched = Watched()
    for looks, load in [(20_000, 0.01), (500, 1), (5000, 1), (25, 0), (400, 0)]:
        assert watched.step(looks, load) is None


def test_a_thread_without_work_is_not_hung():
    watched = Watched()
    assert not any(watched.dog.finds_it_hung() for _ in range(1000))
