"""What a tier holds, and what it gives up first. RAM and disk each keep one of these in SQLite.

An entry's worth is the time of its last use plus a bonus for reuse and for the cost to recompute
its conversation. Time is counted in turnovers of the tier, so the policy suits any size and pace.
No block is worth more than its parent, and ties go to the deeper one: tails leave before heads.
"""

import math
import sqlite3
from collections.abc import Container
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.protocol.blocks import BLOCK_TOKENS, BlockHash, link
from engine.protocol.tokens import Tokens, common_prefix

TURNOVERS_PER_DOUBLING = 0.05
CHEAP_CONVERSATION_TOKENS = 1024
DEMOTED = 0.0
SPARE = -1.0  # the worth of a copy of what the pool holds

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
LAYOUT = "SELECT sql FROM sqlite_master ORDER BY name"
MISTYPED = """SELECT (SELECT count(*) != 1 OR typeof(bytes) NOT IN ('integer', 'real')
        OR typeof(clock) NOT IN ('integer', 'real') FROM totals)
    OR EXISTS (SELECT 1 FROM entries WHERE typeof(key) || typeof(tokens) || typeof(depth)
        || typeof(size) || typeof(uses) || typeof(worth) != 'blobblobintegerintegerintegerreal'
        OR uses < 0)"""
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


@dataclass(frozen=True)
class Claim:
    """On what grounds an entry asks for room."""

    conversation_tokens: int
    is_spare: bool = False
    """The pool keeps it too, so RAM gives it only room that is free."""
    is_tail_first: bool = False
    """Its parent is still in the pool, and follows later."""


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

    def is_sound(self) -> bool:
        """SQLite checks neither the schema's meaning nor the types of values."""
        with closing(sqlite3.connect(":memory:")) as fresh:
            Catalog(fresh).create()
            expected = fresh.execute(LAYOUT).fetchall()
        return (
            self._sql(LAYOUT).fetchall() == (expected if self.exists else [])
            and self._sql("PRAGMA integrity_check").fetchall() == [("ok",)]
            and not (self.exists and self._sql(MISTYPED).fetchone()[0])
        )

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

    def lists(self, entry: Entry) -> bool:
        """With this very scope and these very tokens, whatever its key."""
        row = (entry.parent, entry.is_checkpoint, entry.root, entry.content)
        return self._sql(f"{CHILDREN} AND tokens = ?", row).fetchone() is not None

    def shorter(self, block: Entry) -> Entry | None:
        """The partial block that `block` has grown from."""
        found = self._prefixes(block, is_checkpoint=False)
        return next((entry for entry in found if entry.end < block.end), None)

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

    def demote(self, keys: list[BlockHash], worth: float = DEMOTED) -> None:
        rows = [(worth, key) for key in keys]
        self._database.executemany("UPDATE entries SET worth = ? WHERE key = ?", rows)

    def admit(
        self, entry: Entry, size: int, claim: Claim, budget: int, pinned: Container[BlockHash] = ()
    ) -> list[BlockHash] | None:
        """Record `entry`. Returns the keys that made way for it, or None if it is worth less."""
        worth = SPARE if claim.is_spare else self._stamp(claim.conversation_tokens)
        if entry.start > 0 and not (entry.is_checkpoint or claim.is_tail_first or claim.is_spare):
            parent_worth = self._worth(entry.parent)
            if parent_worth is None:
                return None
            worth = min(worth, parent_worth)
        if size > budget:
            return None
        if not claim.is_spare:
            self.age(size / budget)
        victims = self._victims(self.used_bytes + size - budget, (worth, -entry.end), pinned)
        if victims is None:
            return None
        if not entry.is_checkpoint:
            victims += [shorter.key for shorter in self._prefixes(entry, is_checkpoint=False)]
        self.remove(victims)
        row = (entry.key, entry.root, entry.parent, entry.is_checkpoint, entry.content, entry.end)
        self._sql("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?)", (*row, size, worth))
        if claim.is_tail_first and not claim.is_spare:
            self.raise_to_children(entry)
        return list(dict.fromkeys(victims))

    def raise_to_children(self, block: Entry) -> None:
        """For a block that arrives after those that depend on it."""
        self._sql(
            """UPDATE entries SET worth = max(worth, (SELECT coalesce(max(worth), 0) FROM entries
                WHERE parent = ?1)) WHERE key = ?1""",
            (block.key,),
        )

    def age(self, turnovers: float) -> None:
        self._sql("UPDATE totals SET clock = clock + ?", (turnovers,))

    def shrink(self, budget: int) -> list[BlockHash]:
        self._sql("UPDATE totals SET bytes = (SELECT total(size) FROM entries)")
        victims = self._victims(self.used_bytes - budget, below=(math.inf, 0)) or []
        self.remove(victims)
        return victims

    def remove(self, keys: list[BlockHash]) -> None:
        self._database.executemany("DELETE FROM entries WHERE key = ?", [(key,) for key in keys])

    def _victims(
        self, excess: int, below: tuple[float, int], pinned: Container[BlockHash] = ()
    ) -> list[BlockHash] | None:
        victims: list[BlockHash] = []
        rows = self._sql("SELECT key, size, worth, depth FROM entries ORDER BY worth, depth DESC")
        for key, size, worth, depth in rows:
            if excess <= 0 or (worth, -depth) >= below:
                break
            if key not in pinned:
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
