import threading
from types import SimpleNamespace

import pytest

from engine.sampling import lanes


def test_one_user_s_backlog_takes_only_its_own_threads():
    shared, released, started = lanes.Lanes("test", 2), threading.Event(), []

    def slow():
        started.append(1)
        released.wait(20)

    backlog = [shared.submit("heavy", slow, rivals=0) for _ in range(100)]
    assert shared.submit("other", lambda: 7, rivals=0).result(10) == 7
    assert backlog.pop().cancel() and len(started) <= 2
    released.set()
    assert [future.result(10) for future in backlog] == [None] * len(started)


@pytest.mark.parametrize("rivals", [0, 1, 3])
def test_a_busy_lane_gets_an_equal_part_of_the_time(monkeypatch, rivals):
    passed = []
    clock = SimpleNamespace(monotonic=lambda: sum(passed), sleep=passed.append)
    monkeypatch.setattr(lanes, "time", clock)
    shared = lanes.Lanes("test", 1)
    for _ in range(100):
        shared.submit("heavy", lambda: clock.sleep(0.1), rivals=rivals).result(10)
    assert sum(passed) == pytest.approx(10 * (1 + rivals), rel=0.05)
