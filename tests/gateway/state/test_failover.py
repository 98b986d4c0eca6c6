"""A node that goes silent is replaced within the 15 s that `until` allows."""

import asyncio
import itertools
import signal
from contextlib import ExitStack
from functools import partial

import pytest
from redis import Redis
from redis.crc import key_slot

from bench import servers
from engine.protocol.errors import StartupError
from engine.protocol.events import CacheEvent
from gateway.state import redis_link, redis_primary
from gateway.state.index import Holder
from gateway.state.redis_link import RedisLink
from tests.gateway.state.replicas import BLOCKS, cluster_node, match, replica, sentinel, until

QUICK_SYNC = ("--repl-diskless-sync-delay", 0)


def admin(server):
    return Redis(port=server.port, decode_responses=True)


def hosts(*nodes):
    return ",".join(f"127.0.0.1:{node.port}" for node in nodes)


def is_in_sync(standby):
    return admin(standby).info("replication").get("master_link_status") == "up"


async def freeze_and_see_replaced(url, primary, standby, allow_failover):
    """Failover is allowed only then, so that a stall of the machine cannot bring it on early."""
    async with replica(url) as (link, index, ledger):
        primary.process.send_signal(signal.SIGSTOP)
        allow_failover()
        index.change("a", CacheEvent("slot:0", "hold", BLOCKS[:3]))
        assert await ledger.lease("slot")

        async def has_moved():
            if not link.is_up:  # then a request is answered without a turn of the event loop
                with pytest.raises(StopIteration) as answer:
                    match(index, BLOCKS, ["a"]).send(None)
                assert answer.value.value == {Holder("a", "slot", "0"): 3}
            return link.is_up and admin(standby).keys("*:blocks:*")

        await until(has_moved)
        async with replica(standby.url) as (_, other, theirs):
            await until(lambda: match(other, BLOCKS, ["a"]))
            assert (await theirs.elsewhere(["slot"])).leased
            primary.kill()


@pytest.fixture
async def watched(tmp_path):
    """A primary, its standby and their sentinel."""
    with ExitStack() as stack:
        primary = stack.enter_context(servers.redis(*QUICK_SYNC))
        flags = ("--replicaof", "127.0.0.1", primary.port, "--dir", tmp_path)
        standby = stack.enter_context(servers.redis(*flags))
        await until(lambda: is_in_sync(standby))
        monitor = f"sentinel monitor map 127.0.0.1 {primary.port} 1"
        watcher = stack.enter_context(sentinel(tmp_path, monitor))
        known = admin(watcher).sentinel_slaves
        await until(lambda: any(one["master-link-status"] == "ok" for one in known("map")))
        yield primary, standby, watcher


async def test_a_primary_and_the_first_sentinel_that_freeze_together_are_replaced(
    watched, tmp_path
):
    primary, standby, watcher = watched
    monitor = f"sentinel monitor map 127.0.0.1 {primary.port} 1"
    with sentinel(tmp_path, monitor) as first, sentinel(tmp_path, monitor) as third:
        await until(lambda: len(admin(watcher).sentinel_sentinels("map")) == 2)

        def allow_failover():
            first.process.send_signal(signal.SIGSTOP)
            admin(watcher).sentinel_set("map", "down-after-milliseconds", 300)

        url = f"redis+sentinel://{hosts(first, watcher, third)}/map"
        await freeze_and_see_replaced(url, primary, standby, allow_failover)


async def test_a_primary_that_still_answers_is_left_when_the_sentinels_leave_it(
    watched, tmp_path, monkeypatch
):
    monkeypatch.setattr(redis_link, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(redis_link, "ANSWER_SECONDS", 10)
    monkeypatch.setattr(redis_primary, "ASK_SECONDS", 0.3)
    primary, standby, watcher = watched
    with sentinel(tmp_path) as first:
        first.process.send_signal(signal.SIGSTOP)  # from before the start
        async with replica(f"redis+sentinel://{hosts(first, watcher)}/map") as (link, _, ledger):
            assert await ledger.lease("slot")
            ledger.release("slot", "a note")
            await ledger.settle()
            admin(watcher).execute_command("SENTINEL", "FAILOVER", "map")
            link.on_refill.append((has_moved := asyncio.Event()).set)
            await until(has_moved.is_set)
            ledger.write("record", "new")
            async with replica(standby.url) as (_, _, other):
                await until(lambda: other.read("record"))
                assert (await other.lease("slot")).note == ""
            assert admin(primary).info("replication")["role"] == "master"


async def test_a_frozen_primary_of_a_cluster_is_replaced(tmp_path):
    flags = (*QUICK_SYNC, "--cluster-node-timeout", 400, "--cluster-replica-validity-factor", 0)
    flags += ("--cluster-replica-no-failover", "yes")
    with ExitStack() as stack:
        nodes = [stack.enter_context(cluster_node(tmp_path, *flags)) for _ in range(4)]
        primary, *_, standby = nodes
        assert key_slot(b"{warmslot}") > 1
        for epoch, (node, slots) in enumerate(zip(nodes, ["2 16383", "0 0", "1 1"], strict=False)):
            admin(node).execute_command(f"CLUSTER ADDSLOTSRANGE {slots}")
            admin(node).execute_command("CLUSTER SET-CONFIG-EPOCH", epoch + 1)
        for one, other in itertools.combinations(nodes, 2):
            admin(one).execute_command("CLUSTER MEET", "127.0.0.1", other.port, other.bus)

        def all_see(word, count):
            views = (admin(node).execute_command("CLUSTER", "NODES") for node in nodes)
            return all(view.count(word) == count for view in views)

        await until(lambda: all_see("master", 4))
        primary_id = admin(primary).execute_command("CLUSTER", "MYID")
        admin(standby).execute_command("CLUSTER", "REPLICATE", primary_id)
        await until(lambda: all_see("slave", 1) and is_in_sync(standby))
        await until(lambda: "state:ok" in admin(primary).execute_command("CLUSTER", "INFO"))
        url = f"redis+cluster://{hosts(primary)}"
        allow = partial(admin(standby).config_set, "cluster-replica-no-failover", "no")
        await freeze_and_see_replaced(url, primary, standby, allow)


async def test_sentinels_have_a_user_of_their_own(tmp_path):
    with ExitStack() as stack:
        primary = stack.enter_context(servers.redis("--requirepass", "inner"))
        lines = [f"sentinel monitor map 127.0.0.1 {primary.port} 1", "sentinel auth-pass map inner"]
        lines += ["user default off", "user watcher on >s@cret +sentinel|masters"]
        watcher = stack.enter_context(sentinel(tmp_path, *lines))
        url = f"redis+sentinel://:inner@{hosts(watcher)}/map?sentinel_username=watcher"
        async with replica(f"{url}&sentinel_password=s%40cret") as (link, *_):
            assert link.is_up
        with pytest.raises(StartupError, match="password") as refusal:
            await RedisLink(f"{url}&sentinel_password=hunter@hunter").start()
        assert "hunter" not in str(refusal.value) and "inner" not in str(refusal.value)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter/2@127.0.0.1:1",
        "redis://hunter:2/hunter@127.0.0.1:1",
        "redis://hunter:2?hunter@127.0.0.1:1",
        "redis://hunter:2#hunter@127.0.0.1:1",
        "redis://:[hunter]@127.0.0.1:1",
        "redis://127.0.0.1:1?sentinel_password=hunter",
        "redis+sentinel://:hunter/2@127.0.0.1:1/map",
        "redis+sentinel://:hunter@127.0.0.1:1",
        "redis+sentinel://127.0.0.1:1/map?sentinel_password=a&hunter=2",
        "redis+hunter://127.0.0.1:1",
    ],
)
def test_a_wrong_url_is_refused_without_its_secrets(url):
    with pytest.raises(StartupError, match="Redis URL") as refusal:
        RedisLink(url)
    assert "hunter" not in str(refusal.value)


async def test_a_password_that_the_server_quotes_is_left_out():
    with servers.redis("--rename-command", "HELLO", "", "--rename-command", "AUTH", "") as redis:
        with pytest.raises(StartupError, match="unknown command") as refusal:
            await RedisLink(f"redis://:hunter2@{hosts(redis)}").start()
        assert "hunter2" not in str(refusal.value)


async def test_a_socket_file_is_a_url_too(tmp_path_factory):
    file = tmp_path_factory.mktemp("r") / "s"
    with servers.redis("--unixsocket", file):
        async with replica(f"unix://{file}?db=1") as (link, *_):
            assert link.is_up
