import os
from concurrent.futures import ThreadPoolExecutor

from gateway.observe import output
from gateway.observe.output import Output
from tests.support.servers import eventually


def test_lines_wait_for_a_reader_up_to_a_budget_and_the_rest_are_counted(monkeypatch):
    monkeypatch.setattr(output, "BACKLOG_BYTES", 200_000)
    reading, writing = os.pipe()
    stream = Output(writing)
    for number in range(5000):
        stream.say(f"{number:099}")
    with os.fdopen(reading) as reader, ThreadPoolExecutor(1) as thread:
        lines = thread.submit(list, reader)
        stream.flush()
        os.close(writing)
        numbers = [*map(int, lines.result())]
    assert len(numbers) >= 2000 and stream.dropped == 5000 - len(numbers) > 0
    assert numbers == sorted(numbers)


def test_a_reader_that_has_gone_costs_only_the_lines():
    reading, writing = os.pipe()
    os.close(reading)
    stream = Output(writing)
    stream.say("a")
    eventually(lambda: stream.dropped == 1)
    os.close(writing)
