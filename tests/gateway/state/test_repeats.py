"""Redis runs a script, its answer is lost, and the client sends the script again."""

import asyncio
from contextlib import suppress
from types import SimpleNamespace

import pytest

from bench import servers
from gateway.state import redis_link
from gateway.state.shelves import Entry
from gateway.state.shelves_in_redis import RedisShelves
from tests.gateway.state.replicas import replica


@pytest.fixture
async def sides(monkeypatch):
    """A replica that loses the answer to the next call with `line.word` in it, and another."""
    monkeypatch.setattr(redis_link, "ANSWER_SECONDS", 10)
    line = SimpleNamespace(word=None, lost=0)

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", redis.port)
        with suppress(OSError):
            answering = asyncio.create_task(carry_answers(far_reader, writer, doomed := []))
            while data := await reader.read(2**16):
                if line.word and line.word in data:
                    doomed.append(line.word)
                    line.word = None
                far_writer.write(data)
        far_writer.close()
        await answering

    async def carry_answers(reader, writer, doomed):
        while (data := await reader.read(2**16)) and not doomed:
            writer.write(data)
        line.lost += len(doomed)
        writer.close()

    with servers.redis() as redis:
        listener = await asyncio.start_server(connect, "127.0.0.1", 0)
        url = f"redis://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        async with listener, replica(url) as (link, _, ledger), replica(redis.url) as (*_, other):
            yield line, link, ledger, other
            assert line.lost == 1 and link.is_up


async def test_tokens_are_charged_once(sides):
    line, _, ledger, other = sides
    line.word = b"spend"
    ledger.spend("key", 500, 1)
    await ledger.settle()
    assert 499 < await other.debt("key", 1) <= 500


async def test_a_lease_counts_once_and_brings_back_no_earlier_note(sides):
    line, _, ledger, other = sides
    for side, note in ((ledger, "red"), (other, "blue")):
        assert await side.lease("slot")
        side.release("slot", note)
        await side.settle()
    line.word = b"lease"
    assert (await ledger.lease("slot")).note != "red"
    assert [bool(await other.lease("slot", 2)) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("operation", [b"write", b"delete"])
async def test_a_stored_response_takes_its_room_once_and_is_deleted_once(sides, operation):
    line, link, *_ = sides
    shelves, entries = RedisShelves(link, budget=5000), [Entry(f"a/{n}", b"x" * 1000) for n in "01"]
    assert not await shelves.delete(["a/0"])  # so that Redis has the script
    line.word = operation
    assert await shelves.write(entries)
    assert await shelves.delete(["a/0"])
    assert [*await shelves.read(["a/0", "a/1"], 5000)] == ["a/1"]
