"""A gateway's side of Redis, and the kinds of Redis that it can be given."""

import asyncio
import inspect
from contextlib import asynccontextmanager

from bench import servers, tools
from engine.protocol.blocks import chain, root_hash
from engine.protocol.tokens import as_tokens
from gateway.state.in_redis import RedisIndex, RedisLedger
from gateway.state.redis_link import RedisLink

BLOCKS = chain(root_hash("model", ""), as_tokens(range(64 * 3000)))


@asynccontextmanager
async def replica(url):
    link = RedisLink(url)
    await link.start()
    try:
        yield link, RedisIndex(link), RedisLedger(link)
    finally:
        await link.close()


async def match(index, blocks, owners):
    return index.match(blocks, owners, await index.look_up(blocks, owners))


async def until(condition, seconds=15):
    async with asyncio.timeout(seconds):
        while True:
            result = condition()
            if await result if inspect.isawaitable(result) else result:
                return
            await asyncio.sleep(0.02)


def sentinel(folder, *lines):
    port = servers.free_port()
    file = folder / f"sentinel-{port}.conf"
    file.write_text("\n".join([f"port {port}", "bind 127.0.0.1", f"dir {folder}", *lines, ""]))
    return servers.Server([tools.redis_server(), file, "--sentinel"], port, servers.is_listening)


def cluster_node(folder, *flags):
    bus = servers.free_port()
    (own := folder / str(bus)).mkdir()
    flags = ("--cluster-port", bus, "--cluster-announce-ip", "127.0.0.1", "--dir", own, *flags)
    node = servers.redis("--cluster-enabled", "yes", *flags)
    node.bus = bus
    return node
