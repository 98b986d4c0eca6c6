"""One contract for the index, ledger and shelves, in the process and in each kind of Redis."""

import asyncio
import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from redis import Redis

from bench import servers
from engine.protocol.blocks import chain, root_hash
from engine.protocol.events import CacheEvent
from engine.protocol.tokens import as_tokens
from gateway.state.index import Holder, Index
from gateway.state.ledger import Ledger
from gateway.state.redis_link import RedisLink
from gateway.state.redis_primary import Primary
from gateway.state.redis_urls import parse
from gateway.state.shelves import BOOKKEEPING_BYTES, Entry, Shelves, TooLargeError
from gateway.state.shelves_in_redis import RedisShelves
from tests.gateway.state.replicas import BLOCKS, cluster_node, match, replica, sentinel
from tests.support.certificates import self_signed
from tests.support.servers import eventually

OTHER_SCOPE = chain(root_hash("model", "other"), as_tokens(range(64 * 10)))


def start_redis(kind, stack, folder):
    """The URL of a running Redis of that kind."""
    if kind == "tls":
        key, certificate = self_signed(folder)
        port = servers.free_port()
        files = ("--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no")
        stack.enter_context(servers.redis("--tls-port", port, *files))
        return f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}"
    if kind == "cluster":
        node = stack.enter_context(cluster_node(folder))
        admin = Redis(port=node.port)
        admin.execute_command("CLUSTER ADDSLOTSRANGE 0 16383")
        eventually(
            lambda: "ok" in str(admin.execute_command("CLUSTER INFO")).split("cluster_slots")[0]
        )
        return f"redis+cluster://127.0.0.1:{node.port}"
    master = stack.enter_context(servers.redis("--requirepass", "p@ss"))
    if kind == "plain":
        return f":p%40ss@127.0.0.1:{master.port}/2"
    lines = (f"sentinel monitor map 127.0.0.1 {master.port} 1", "sentinel auth-pass map p@ss")
    port = stack.enter_context(sentinel(folder, *lines)).port
    return f"redis+sentinel://:p%40ss@127.0.0.1:{servers.free_port()},127.0.0.1:{port}/map"


@pytest.fixture(scope="module", params=["process", "plain", "tls", "sentinel", "cluster"])
def url(request, tmp_path_factory):
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp("redis")
        yield request.param != "process" and start_redis(request.param, stack, folder)


@pytest.fixture
async def sides(url):
    """An index and a ledger to write to, and the pair that must see it."""
    if not url:
        yield (Index(), Ledger()) * 2
        return
    async with replica(url) as (_, *writer), replica(url) as (_, *reader):
        yield *writer, *reader


async def test_the_index_finds_each_holders_longest_prefix(sides):
    writer, ledger, reader, _ = sides
    writer.change("a", CacheEvent("slot:0", "hold", BLOCKS[:2500]))
    writer.change("a", CacheEvent("slot:1", "hold", BLOCKS[:9]))
    writer.change("a", CacheEvent("slot:1", "hold", BLOCKS[:3]))
    writer.change("a", CacheEvent("slot:2", "hold", OTHER_SCOPE))
    writer.change("b", CacheEvent("ram", "add", BLOCKS[:4]))
    writer.change("b", CacheEvent("ram", "add", BLOCKS[4:8]))
    writer.change("b", CacheEvent("ram", "drop", BLOCKS[6:]))
    writer.change("c", CacheEvent("ram", "add", BLOCKS[:4]))
    await ledger.settle()

    expected = {Holder("a", "slot", "0"): 2500, Holder("a", "slot", "1"): 3, Holder("b", "ram"): 6}
    assert await match(reader, BLOCKS, ["a", "b"]) == expected
    assert await match(reader, BLOCKS[:1], ["c"]) == {Holder("c", "ram"): 1}
    assert await match(reader, [], ["a"]) == await match(reader, OTHER_SCOPE, ["b"]) == {}

    writer.forget("a")
    writer.change("b", CacheEvent("ram", "hold", []))
    await ledger.settle()
    assert await match(reader, BLOCKS, ["a", "b"]) == {}


async def test_a_lease_is_exclusive_and_hands_its_note_on_once(sides):
    _, first, _, second = sides
    assert await first.lease("slot") and not await second.lease("slot")
    first.release("slot", "a note")
    await first.settle()
    assert (await second.lease("slot")).note == "a note"
    second.release("slot")
    await second.settle()
    assert (await first.lease("slot")).note == ""
    assert [bool(await side.lease("key", 3)) for side in (first, second) * 2] == [True] * 3 + [
        False
    ]


async def test_spent_tokens_are_owed_and_refunded(sides):
    _, first, _, second = sides
    first.spend("key", 500, 60)
    first.spend("key", -100, 60)
    await first.settle()
    assert 380 < await second.debt("key", 60) <= 400


async def test_a_lookup_yields_to_what_changed_here_since():
    with servers.redis() as redis:
        async with replica(redis.url) as (link, index, _):
            index.change("a", CacheEvent("slot:0", "hold", BLOCKS[:5]))
            await link.settle()
            remote = await index.look_up(BLOCKS, ["a"])
            index.change("a", CacheEvent("slot:0", "hold", []))
            index.change("a", CacheEvent("slot:1", "hold", BLOCKS[:2]))
            assert index.match(BLOCKS, ["a"], remote) == {Holder("a", "slot", "1"): 2}


@pytest.mark.parametrize("fault", ["frozen", "restarted", "flushed"])
async def test_without_redis_the_local_copy_serves_and_then_refills_it(fault):
    expected = {Holder("a", "ram"): 5}
    with servers.redis() as redis:
        async with replica(redis.url) as (link, index, ledger):
            index.change("a", CacheEvent("ram", "add", BLOCKS[:3]))
            await link.settle()
            if fault == "flushed":
                Redis(port=redis.port).flushall()
            else:
                redis.process.send_signal(signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
            index.change("a", CacheEvent("ram", "add", BLOCKS[3:5]))
            assert await match(index, BLOCKS, ["a"]) == expected
            assert not ledger.is_valid(await ledger.lease("slot"))
            redis.start() if fault == "restarted" else redis.process.send_signal(signal.SIGCONT)

            async with replica(redis.url) as (_, other, theirs), asyncio.timeout(20):
                while not (await theirs.elsewhere(["slot"])).leased:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                await link.settle()
                assert await match(other, BLOCKS, ["a"]) == expected


async def test_the_leases_of_a_replica_that_stopped_reporting_lapse():
    with servers.redis() as redis:
        async with replica(redis.url) as (_, _, survivor):
            async with replica(redis.url) as (_, _, gone):
                assert await gone.lease("slot")
            assert await survivor.lease("slot")


async def test_questions_of_one_moment_share_a_round_trip():
    with servers.redis() as redis:
        async with replica(redis.url) as (_, index, ledger):
            store = Redis(port=redis.port)
            store.config_resetstat()
            await asyncio.gather(
                index.look_up(BLOCKS, ["a"]),
                ledger.lease("key"),
                ledger.debt("key", 1),
                ledger.elsewhere([]),
            )
            assert store.info("commandstats")["cmdstat_evalsha"]["calls"] == 1


@pytest.mark.parametrize("steps", range(4))
async def test_a_link_closes_whatever_it_is_in_the_middle_of(steps):
    with servers.redis() as redis:
        await (link := RedisLink(redis.url)).start()
        link.report("{}")
        for _ in range(steps):
            await asyncio.sleep(0)
        closed, _ = await asyncio.wait([asyncio.create_task(link.close())], timeout=10)
        async with replica(redis.url) as (other, *_):
            assert closed and not other.roster.silences()


async def test_records_and_lists_are_shared(sides):
    _, first, _, second = sides
    first.write("record", "value")
    assert await first.read("record") == "value"
    await first.settle()
    assert await second.read("record") == "value"
    first.write("record", "")
    await first.settle()
    assert await second.read("record") == ""
    assert await first.enrol("list", "ab") == ["ab"]
    assert await second.enrol("list", "a", "ab") == ["ab", "a"]


DATA = bytes(range(256)) * 4
SIZE = len(DATA) + BOOKKEEPING_BYTES
AMPLE = 2**30


@pytest.fixture
async def shelving(url):
    """Makes empty shelves with the given limits."""
    if not url:
        yield Shelves
        return
    await (primary := Primary(parse(url))).find()
    async with primary.client as admin:
        await admin.flushdb()
    async with replica(url) as (link, *_):
        yield lambda **limits: RedisShelves(link, **limits)


def entries(shelf, count):
    return [Entry(f"{shelf}/{number}", DATA) for number in range(count)]


async def left(shelves, written):
    return [*await shelves.read([entry.name for entry in written], AMPLE)]


async def test_an_entry_is_read_with_its_ancestors_up_to_a_limit(shelving):
    shelves = shelving()
    links = [Entry(f"a/{n}", DATA, f"a/{n - 1}" if n else "") for n in range(5)]
    assert await shelves.write(links)
    expected = {link.name: DATA for link in links[:4]}
    assert await shelves.read(["a/1", "a/3", "a/absent"], 4 * SIZE) == expected
    with pytest.raises(TooLargeError):
        await shelves.read(["a/3"], 4 * SIZE - 1)
    assert await shelves.delete(["a/absent", "a/2"])
    assert not await shelves.delete(["a/2"])
    assert [*await shelves.read(["a/4"], AMPLE)] == ["a/4", "a/3"]


async def test_the_fullest_shelf_loses_what_it_used_least_recently(shelving):
    shelves = shelving(budget=10 * SIZE)
    quiet, busy, late = entries("quiet", 3), entries("busy", 30), entries("late", 3)
    await shelves.write(quiet)
    for entry in busy:
        await shelves.read(["busy/0"], AMPLE)
        assert await shelves.write([entry])
    assert await left(shelves, busy) == [f"busy/{n}" for n in (0, *range(24, 30))]
    assert await shelves.write(late)
    assert [len(await left(shelves, shelf)) for shelf in (quiet, busy, late)] == [3, 4, 3]

    assert not await shelves.write([Entry("busy/huge", DATA * 30)])
    assert [len(await left(shelves, shelf)) for shelf in (quiet, late)] == [3, 3]


async def test_what_is_deleted_leaves_room(shelving):
    shelves, written = shelving(budget=4 * SIZE), entries("a", 6)
    await shelves.write(written[:4])
    await shelves.delete(["a/2", "a/3"])
    await shelves.write(written[4:])
    assert await left(shelves, written) == ["a/0", "a/1", "a/4", "a/5"]


async def test_what_has_expired_is_gone_and_leaves_room(shelving, url):
    shelves, old = shelving(budget=4 * SIZE, seconds=0.05), entries("old", 4)
    await shelves.write(old)
    await asyncio.sleep(0.06)
    assert await left(shelves, old) == []
    # In a Redis that others keep using, the lists of entries outlive the entries.
    await (shelving() if url else shelves).write(old)
    await asyncio.sleep(0.06)
    assert await shelves.write(entries("new", 4))


async def test_reading_an_entry_in_the_process_renews_its_ancestors(monkeypatch):
    shelves, clock = Shelves(seconds=10), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("gateway.state.shelves.time", clock)
    await shelves.write([*entries("a", 2), Entry("a/2", DATA, "a/0")])
    clock.monotonic = lambda: 9
    await shelves.read(["a/2"], AMPLE)
    clock.monotonic = lambda: 18
    assert await left(shelves, entries("a", 3)) == ["a/0", "a/2"]
