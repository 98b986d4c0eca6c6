"""Finds the node that has our keys, among those of a Sentinel service or a Cluster.

redis-py asks one node after another, and moves on only at a timeout of its own, which a stall of
ours would set off too. So all of them are asked at once here, and then a plain client is used.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

from redis.crc import key_slot
from redis.exceptions import RedisError

from gateway.state.redis_urls import Address, RedisUrl, client
from gateway.tasks import timeout_while_awake

KEY_PREFIX = "{warmslot}"
ASK_SECONDS = 1.0
FAILURES = (RedisError, OSError, TimeoutError)


class Answer(NamedTuple):
    primary: Address
    failovers: int = 0
    """Sentinel's configuration epoch. A sentinel that has been away gives a lower one."""


class Primary:
    def __init__(self, url: RedisUrl) -> None:
        self.address: Address | None = None
        self.client = client(url.options)
        self._url = url
        self._nodes: list[Address] = []
        self._informants: dict[Address, Any] = {}

    async def find(self) -> None:
        if self._url.topology and (address := await self._locate()) != self.address:
            await _close(self.client)
            self.address, self.client = address, client(self._url.options, address)

    async def has_moved(self) -> bool:
        """Sentinel's former primary takes writes for a while yet. A Cluster's refuses them."""
        with suppress(*FAILURES):
            return self._url.topology == "sentinel" and await self._locate() != self.address
        return False

    async def close(self) -> None:
        await asyncio.gather(*map(_close, [self.client, *self._informants.values()]))

    async def _locate(self) -> Address:
        asked = dict.fromkeys([*self._url.seeds, *self._nodes])
        for address in self._informants.keys() - asked.keys():
            await _close(self._informants.pop(address))
        answers = await asyncio.gather(*map(self._ask, asked))
        votes = Counter(answer for answer in answers if isinstance(answer, Answer))
        if not votes:
            raise RedisError("; ".join(dict.fromkeys(map(str, answers))))
        return max(votes, key=lambda answer: (answer.failovers, votes[answer])).primary

    async def _ask(self, address: Address) -> Answer | str:
        """A text says why that node names no primary."""
        if address not in self._informants:
            self._informants[address] = client(self._url.seed_options, address)
        try:
            async with timeout_while_awake(ASK_SECONDS):
                if self._url.topology == "sentinel":
                    return await self._ask_sentinel(self._informants[address])
                return await self._ask_cluster(self._informants[address], address[0])
        except FAILURES as error:
            return reason_for(error)

    async def _ask_sentinel(self, sentinel: Any) -> Answer | str:
        primary = (await sentinel.sentinel_masters()).get(self._url.service)
        if not primary:
            return "a sentinel knows no such service"
        if primary["is_sdown"] or primary["is_odown"]:
            return "a sentinel takes the primary for down"
        return Answer((primary["ip"], primary["port"]), int(primary["config-epoch"]))

    async def _ask_cluster(self, node: Any, own_host: str) -> Answer | str:
        # A node that does not know its address gives an empty one.
        shards = {
            range(first, last + 1): [((m[0] or b"").decode() or own_host, m[1]) for m in members]
            for first, last, *members in await node.execute_command("CLUSTER", "SLOTS")
        }
        for slots, members in shards.items():
            if key_slot(KEY_PREFIX.encode()) in slots:
                self._nodes = [member for shard in shards.values() for member in shard]
                return Answer(members[0])
        return "no node of the cluster serves our hash slot"


def reason_for(failure: Exception) -> str:
    return str(failure) or "it does not answer"


async def _close(redis: Any) -> None:
    with suppress(*FAILURES):
        async with timeout_while_awake(ASK_SECONDS):  # TLS waits for the peer's goodbye
            await redis.aclose()
