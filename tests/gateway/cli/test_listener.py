"""The limit on how long a client may stop reading, which the kernel enforces for the listener."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.cli import serve
from gateway.config.settings import Settings

REPLY = bytes(16 * 2**20)  # more than the kernel buffers


@pytest.fixture
def stalled(monkeypatch, models):
    """A client that has read nothing yet, and the sending of a long reply to it."""
    monkeypatch.setattr(serve, "UNREAD_SECONDS", 2)
    with (
        ThreadPoolExecutor(1) as threads,
        serve._listen(Settings(model=str(models["full"]), port=0)) as listener,
        socket.create_connection(listener.getsockname(), timeout=30) as client,
        listener.accept()[0] as connection,
        client.makefile("rb") as reader,
    ):
        yield reader, threads.submit(connection.sendall, REPLY)


def test_a_reader_that_pauses_within_the_limit_loses_nothing(stalled):
    reader, sending = stalled
    time.sleep(0.5)
    assert not sending.done()
    assert reader.read(len(REPLY)) == REPLY


def test_a_reader_that_pauses_past_the_limit_is_dropped(stalled):
    _, sending = stalled
    assert isinstance(sending.exception(timeout=30), TimeoutError)
