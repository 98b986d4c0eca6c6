"""What a tier holds, and what it gives up first. RAM and disk each keep one of these in SQLite.

An entry's worth is the time of its last use plus a bonus for reuse and for the cost to recompute
its conversation. Time is counted in turnovers of the tier, so the policy suits any size and pace.
No block is worth more than its parent, and ties go to the deeper one: tails leave before heads.
"""

import math
import sqlite3
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.protocol.blocks import BLOCK_TOKENS, BlockHash, link
from engine.protocol.tokens import Tokens, common_prefix

TURNOVERS_PER_DOUBLING = 0.05
CHEAP_CONVERSATION_TOKENS = 1024

SCHEMA = (
    """CREATE TABLE entries (key BLOB PRIMARY KEY, root BLOB, parent BLOB, is_checkpoint INT,
        tokens BLOB, depth INT, size INT, uses INT, worth REAL)""",
    "CREATE INDEX children ON entries (parent, is_checkpoint, tokens)",
    "CREATE INDEX victims ON entries (worth, depth DESC)",
    "CREATE TABLE totals AS SELECT 0 AS bytes, 0.0 AS clock",
    "CREATE TRIGGER added AFTER INSERT ON entries BEGIN"
    " UPDATE totals SET bytes = bytes + new.size; END",
    "CREATE TRIGGER removed AFTER DELETE ON entries BEGIN"
    " UPDATE totals SET bytes = bytes - old.size; END",
    "PRAGMA user_version = 1",
)
CHILDREN = "SELECT tokens FROM entries WHERE parent = ? AND is_checkpoint = ? AND root = ?"


@dataclass(frozen=True)
class Entry:
    """The KV of up to one block of tokens after `parent`, or the checkpoint taken after them."""

    root: BlockHash
    parent: BlockHash
    start: int
    content: bytes
    is_checkpoint: bool = False

    @cached_property
    def key(self) -> BlockHash:
        # Derived and never read back, so that a damaged catalog cannot name another prefix's KV.
        return link(self.parent, self.content + b"!" * self.is_checkpoint)

    @property
    def tokens(self) -> Tokens:
        return np.frombuffer(self.content, np.int32, len(self.content) // 4)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Catalog:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._sql = database.execute
        self._database = database

    @property
    def exists(self) -> bool:
        return bool(self._sql("PRAGMA user_version").fetchone()[0])

    def create(self) -> None:
        for statement in SCHEMA:
            self._sql(statement)

    @property
    def used_bytes(self) -> int:
        return int(self._sql("SELECT bytes FROM totals").fetchone()[0])

    def all_keys(self) -> list[BlockHash]:
        return [key for (key,) in self._sql("SELECT key FROM entries")]

    def summary(self) -> dict[str, int]:
        blocks, tokens, checkpoints = self._sql(
            """SELECT total(NOT is_checkpoint), total(length(tokens) / 4 * (NOT is_checkpoint)),
                total(is_checkpoint) FROM entries"""
        ).fetchone()
        counts = {"blocks": blocks, "tokens": tokens, "checkpoints": checkpoints}
        return {name: int(count) for name, count in counts.items()} | {"bytes": self.used_bytes}

    def closest(self, wanted: Entry) -> tuple[Entry, int]:
        """The stored sibling of `wanted` with the most leading tokens in common, and how many."""
        # In sorted order, the longest common prefix is always with a neighbour.
        after = f"{CHILDREN} AND tokens >= ? ORDER BY tokens LIMIT 1"
        before = f"{CHILDREN} AND tokens < ? ORDER BY tokens DESC LIMIT 1"
        best = (wanted, 0)
        for query in (after, before):
            for (content,) in self._sql(query, (wanted.parent, False, wanted.root, wanted.content)):
                sibling = Entry(wanted.root, wanted.parent, wanted.start, content)
                common = common_prefix(sibling.tokens, wanted.tokens)
                best = max(best, (sibling, common), key=lambda found: found[1])
        return best

    def covers(self, entry: Entry) -> bool:
        if self._worth(entry.key) is not None:
            return True
        is_partial = not entry.is_checkpoint and len(entry.tokens) < BLOCK_TOKENS
        return is_partial and self.closest(entry)[1] == len(entry.tokens)

    def last_checkpoint(self, block: Entry) -> Entry | None:
        """The latest checkpoint that lies within the tokens of `block`."""
        return next(iter(self._prefixes(block, is_checkpoint=True)), None)

    def touch(self, keys: list[BlockHash], conversation_tokens: int) -> None:
        self._database.create_function("doublings", 1, math.log2, deterministic=True)
        stamp = self._stamp(conversation_tokens)
        self._database.executemany(
            "UPDATE entries SET uses = uses + 1, worth = max(worth, ? + ? * doublings(uses + 2))"
            " WHERE key = ?",
            [(stamp, TURNOVERS_PER_DOUBLING, key) for key in keys],
        )

    def demote(self, key: BlockHash) -> None:
        self._sql("UPDATE entries SET worth = 0 WHERE key = ?", (key,))

    def admit(
        self, entry: Entry, size: int, conversation_tokens: int, budget: int
    ) -> list[BlockHash] | None:
        """Record `entry`. Returns the keys that made way for it, or None if it is worth less."""
        worth = self._stamp(conversation_tokens)
        if entry.start > 0 and not entry.is_checkpoint:
            parent_worth = self._worth(entry.parent)
            if parent_worth is None:
                return None
            worth = min(worth, parent_worth)
        if size > budget:
            return None
        self._sql("UPDATE totals SET clock = clock + ?", (size / budget,))
        victims = self._victims(self.used_bytes + size - budget, below=(worth, -entry.end))
        if victims is None:
            return None
        if not entry.is_checkpoint:
            victims += [shorter.key for shorter in self._prefixes(entry, is_checkpoint=False)]
        self.remove(victims)
        row = (entry.key, entry.root, entry.parent, entry.is_checkpoint, entry.content, entry.end)
        self._sql("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?)", (*row, size, worth))
        return list(dict.fromkeys(victims))

    def shrink(self, budget: int) -> list[BlockHash]:
        self._sql("UPDATE totals SET bytes = (SELECT total(size) FROM entries)")
        victims = self._victims(self.used_bytes - budget, below=(math.inf, 0)) or []
        self.remove(victims)
        return victims

    def remove(self, keys: list[BlockHash]) -> None:
        self._database.executemany("DELETE FROM entries WHERE key = ?", [(key,) for key in keys])

    def _victims(self, excess: int, below: tuple[float, int]) -> list[BlockHash] | None:
        victims: list[BlockHash] = []
        rows = self._sql("SELECT key, size, worth, depth FROM entries ORDER BY worth, depth DESC")
        for key, size, worth, depth in rows:
            if excess <= 0 or (worth, -depth) >= below:
                break
            victims.append(key)
            excess -= size
        rows.close()
        return victims if excess <= 0 else None

    def _prefixes(self, entry: Entry, *, is_checkpoint: bool) -> list[Entry]:
        """The siblings whose tokens all lead those of `entry`, longest first."""
        rows = self._sql(
            f"{CHILDREN} AND tokens <= ? AND tokens = substr(?, 1, length(tokens))"
            " ORDER BY tokens DESC",
            (entry.parent, is_checkpoint, entry.root, entry.content, entry.content or b"\0"),
        )
        return [Entry(entry.root, entry.parent, entry.start, row[0], is_checkpoint) for row in rows]

    def _worth(self, key: BlockHash) -> float | None:
        row = self._sql("SELECT worth FROM entries WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def _stamp(self, conversation_tokens: int) -> float:
        clock: float = self._sql("SELECT clock FROM totals").fetchone()[0]
        cost = math.log2(1 + conversation_tokens / CHEAP_CONVERSATION_TOKENS)
        return clock + TURNOVERS_PER_DOUBLING * cost
