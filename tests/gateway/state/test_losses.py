"""Redis evicts keys, refuses writes, or goes back to an earlier state."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from redis import Redis

from bench import servers
from engine.protocol.events import CacheEvent
from gateway.state import in_redis, presence, redis_link
from gateway.state.index import Holder
from tests.gateway.state.replicas import BLOCKS, match, replica, until

LEDGER = "{warmslot}:ledger-v2"
HELD = {Holder("a", "slot", "0"): 5, Holder("a", "ram"): 1500}


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(redis_link, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(redis_link, "ANSWER_SECONDS", 10)
    monkeypatch.setattr(in_redis, "AUDIT_SECONDS", 0.05)
    monkeypatch.setattr(in_redis, "MEND_SECONDS", 0.1)


@pytest.fixture
def redis():
    with servers.redis() as server, Redis(port=server.port) as server.admin:
        yield server


def fill(index):
    for holder, count in HELD.items():
        index.set_blocks(holder, BLOCKS[:count])


async def sees_all(index):
    return await match(index, BLOCKS, ["a"]) == HELD


async def written(link):
    await until(lambda: link.written == link.told)


@asynccontextmanager
async def refilling(link):
    """Ends when the replica has noticed a loss and made up for it."""
    link.on_refill.append((noticed := asyncio.Event()).set)
    yield
    await until(lambda: noticed.is_set() and link.written == link.told)


@pytest.mark.parametrize("lost", ["*:blocks:*", "*:places:*"])
async def test_a_part_of_the_index_that_is_lost_hides_nothing_and_is_refilled(redis, lost):
    async with replica(redis.url) as (link, index, _), replica(redis.url) as (_, other, _):
        index.set_blocks(Holder("a", "slot", "0"), BLOCKS[:3])
        index.set_blocks(Holder("a", "ram"), BLOCKS[:1500])
        await written(link)
        assert redis.admin.delete(*redis.admin.keys(lost))
        index.change("a", CacheEvent("slot:0", "add", BLOCKS[3:5]))
        await written(link)
        assert await sees_all(index)
        await until(lambda: sees_all(other))


async def test_a_slot_that_another_replica_has_emptied_is_not_taken_for_lost(redis):
    async with replica(redis.url) as (link, index, _), replica(redis.url) as (theirs, other, _):
        for side, its_link, blocks in ((index, link, BLOCKS[:3]), (other, theirs, [])):
            side.set_blocks(Holder("a", "slot", "0"), blocks)
            await written(its_link)
        await asyncio.sleep(4 * in_redis.AUDIT_SECONDS)
        assert await match(index, BLOCKS, ["a"]) == await match(other, BLOCKS, ["a"]) == {}


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-random", "volatile-ttl"])
async def test_all_that_maxmemory_evicts_is_refilled(redis, policy):
    async with replica(redis.url) as (link, index, ledger):
        fill(index)
        ledger.write("record", "value")
        ledger.spend("key", 500, 1)
        await ledger.enrol("tenants", "red")
        await ledger.lease("slot")
        await written(link)
        redis.admin.config_set("maxmemory-policy", policy, "maxmemory", 1)
        await until(lambda: not redis.admin.keys("*:blocks:*"))
        assert await sees_all(index)
        assert await ledger.read("record") == "value"
        assert await ledger.enrol("tenants") == ["red"]
        redis.admin.config_set("maxmemory", 0)
        async with replica(redis.url) as (_, other, theirs):
            await until(lambda: sees_all(other))
            assert await theirs.read("record") == "value"
            assert 499 < await theirs.debt("key", 1) <= 500
            assert await theirs.enrol("tenants") == ["red"]
            assert not await theirs.lease("slot")


async def test_a_redis_that_evicts_everything_is_refilled_once_a_heartbeat_at_most(redis):
    async with replica(redis.url) as (link, *_):
        refills = []
        link.on_refill.append(lambda: refills.append(time.monotonic()))
        redis.admin.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", 1)
        await until(lambda: len(refills) > 4)
        assert refills[4] - refills[0] > 3 * redis_link.HEARTBEAT_SECONDS


async def test_a_redis_that_refuses_to_grow_keeps_the_ledger_and_gets_the_index_later(redis):
    async with (
        replica(redis.url) as (link, index, ledger),
        replica(redis.url) as (_, other, theirs),
    ):
        index.set_blocks(Holder("a", "slot", "0"), BLOCKS[:9])
        await written(link)
        redis.admin.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
        fill(index)
        await written(link)
        assert await ledger.lease("slot") and not await theirs.lease("slot")
        assert await sees_all(index) and await match(other, BLOCKS, ["a"]) == {}
        redis.admin.config_set("maxmemory", 0)
        await until(lambda: sees_all(other))


@pytest.mark.parametrize("fault", ["evicted", "gone back"])
async def test_after_a_loss_no_lease_is_trusted_while_another_may_be(redis, monkeypatch, fault):
    monkeypatch.setattr(presence, "SILENT_SECONDS", 0.5)
    async with replica(redis.url) as (link, _, ledger):
        await ledger.lease("slot")
        ledger.release("slot", "red")
        await written(link)
        earlier = redis.admin.dump(LEDGER)
        async with replica(redis.url) as (unaware, _, theirs):
            await unaware._tasks.cancel()  # it stalls, and so notices nothing
            first = await theirs.lease("slot")
            ledger.write("record", "value")
            await written(link)
            assert first.note == "red"
            async with refilling(link):
                if fault == "evicted":
                    redis.admin.delete(LEDGER)
                else:
                    redis.admin.restore(LEDGER, 0, earlier, replace=True)

            async def is_trusted():
                if second := await ledger.lease("slot"):
                    assert second.note == ""
                    ledger.release("slot")
                    return ledger.is_valid(second)
                return False

            await until(is_trusted)
            assert not theirs.presence.is_current


async def test_a_note_from_a_snapshot_is_dropped_and_a_record_is_kept(tmp_path):
    with servers.redis("--dir", tmp_path) as redis:
        async with replica(redis.url) as (link, _, ledger):
            await ledger.lease("slot")
            ledger.release("slot", "red")
            ledger.write("record", "value")
            await written(link)
            Redis(port=redis.port).save()
        redis.kill()
        redis.start()
        await until(lambda: "Ready to accept" in redis.output.rpartition("Redis is starting")[2])
        async with replica(redis.url) as (_, _, new):
            assert (await new.lease("slot")).note == ""
            assert await new.read("record") == "value"


async def test_a_list_keeps_the_words_of_a_replica_that_has_left(redis):
    async with replica(redis.url) as (link, _, ledger):
        await ledger.enrol("tenants", "red")
        async with replica(redis.url) as (_, _, gone):
            await gone.enrol("tenants", "blue")
        ledger.write("record", "value")
        await written(link)
        async with refilling(link):
            redis.admin.delete(LEDGER)
            assert await ledger.enrol("tenants", "red") == ["red", "blue"]
        async with replica(redis.url) as (_, _, new):
            assert await new.enrol("tenants") == ["red", "blue"]


async def test_a_new_ledger_learns_of_a_missing_replica_and_of_no_note(redis, monkeypatch):
    monkeypatch.setattr(presence, "SILENT_SECONDS", 0.3)
    async with replica(redis.url) as (link, _, ledger):
        async with replica(redis.url) as (missing, *_):
            missing.is_up = False  # so it cannot say goodbye
            await missing._tasks.cancel()
        await ledger.lease("slot")
        ledger.release("slot", "a note")
        await until(lambda: link.roster.silences() and link.written == link.told)
        async with refilling(link):
            redis.admin.flushall()
        async with replica(redis.url) as (_, _, new):
            await until(lambda: new.presence.strays_until > time.time() + 60)
            assert (await new.lease("slot")).note == ""


async def test_beside_a_replica_of_an_older_release_no_lease_is_trusted(redis):
    store = redis.admin
    store.sadd("{warmslot}:replicas", "old")
    store.set("{warmslot}:replica:old", "{}")
    store.hset("{warmslot}:roster", "old", time.time())
    store.hset("{warmslot}:lease:slot", "old", '{"serial":1,"count":1}')
    store.set("{warmslot}:record:applicants", " red")
    async with replica(redis.url) as (_, _, ledger):
        assert not ledger.is_valid(await ledger.lease("slot"))
        assert await ledger.enrol("applicants", "blue") == ["red", "blue"]
        [seen] = (at for name, at in store.hgetall("{warmslot}:roster").items() if name != b"old")
        assert time.time() - float(seen) > presence.SILENT_SECONDS
        store.delete("{warmslot}:replica:old")
        await until(lambda: ledger.presence.is_current)


async def test_what_has_expired_is_swept_from_the_ledger(redis):
    async with replica(redis.url) as (link, _, ledger):
        ledger.write("record", "value")
        redis.admin.hset(LEDGER, "record:old", f"{time.time() - 1:.0f} value")
        assert await ledger.read("old") == ""
        link.tell("sweep")
        await written(link)
        assert [redis.admin.hexists(LEDGER, f"record:{n}") for n in ("record", "old")] == [1, 0]
        assert all(redis.admin.ttl(key) > 0 for key in redis.admin.keys("*"))
