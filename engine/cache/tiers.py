"""RAM and disk as one store. RAM takes a block at once, and a thread writes it to disk behind."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import dropwhile
from typing import NamedTuple, TypeVar

from engine.cache.stores.catalog import Catalog, Entry
from engine.cache.stores.disk import DiskTier
from engine.cache.stores.ram import RamTier
from engine.protocol.blocks import BLOCK_TOKENS, BlockHash, chain
from engine.protocol.tokens import Tokens

T = TypeVar("T")


class Stored(NamedTuple):
    """A block whose tokens match the prompt up to the position `end`."""

    entry: Entry
    end: int


def entries(root: BlockHash, tokens: Tokens) -> list[Entry]:
    """`tokens` cut into blocks. The last is partial, and may be empty."""
    parents = [root, *chain(root, tokens)]
    starts = range(0, len(tokens) + 1, BLOCK_TOKENS)
    return [
        Entry(root, parent, start, tokens[start : start + BLOCK_TOKENS].tobytes())
        for parent, start in zip(parents, starts, strict=True)
    ]


class Tiers:
    def __init__(self, ram: RamTier, disk: DiskTier | None) -> None:
        self.ram = ram
        self.disk = disk
        self._writer = ThreadPoolExecutor(1, "disk")
        self._unwritten: dict[BlockHash, Future[None]] = {}
        self._damaged: set[BlockHash] = set()

    @property
    def is_enabled(self) -> bool:
        return self.ram.budget > 0 or self.disk is not None

    def follow(self, blocks: list[Entry], start: int) -> list[Stored]:
        """The stored blocks that continue a prompt from the position `start`, to the token."""
        found: list[Stored] = []

        def extend(catalog: Catalog) -> None:
            reached = found[-1].end if found else start
            for block in blocks[reached // BLOCK_TOKENS :]:
                entry, common = catalog.closest(block)
                if block.start + common <= reached or entry.key in self._damaged:
                    return
                reached = block.start + common
                found.append(Stored(entry, reached))
                if common < BLOCK_TOKENS:
                    return

        self._ask(extend)
        return found

    def last_checkpoint(self, blocks: list[Entry], after: int, limit: int) -> Entry | None:
        """The prompt's latest checkpoint at a position above `after` and at most `limit`."""

        def search(catalog: Catalog) -> Entry | None:
            for block in reversed(blocks[after // BLOCK_TOKENS : limit // BLOCK_TOKENS + 1]):
                content = block.tokens[: limit - block.start].tobytes()
                found = catalog.last_checkpoint(
                    Entry(block.root, block.parent, block.start, content)
                )
                if found and found.end > after and found.key not in self._damaged:
                    return found
            return None

        return max(filter(None, self._ask(search)), key=lambda found: found.end, default=None)

    def read(self, entry: Entry) -> tuple[str, bytes | memoryview] | None:
        """The tier that has the entry, and its bytes."""
        if blob := self.ram.read(entry):
            return "ram", blob
        if self.disk and (stored := self.disk.read(entry)):
            return "disk", stored
        return None

    def discard(self, entry: Entry) -> None:
        """Forget an entry that would not load, even if the disk cannot be changed."""
        self.ram.discard(entry)
        self._damaged.add(entry.key)
        if self.disk:
            self._writer.submit(self.disk.discard, entry)

    def touch(self, used: list[Entry], conversation_tokens: int) -> None:
        keys = [entry.key for entry in used]
        self.ram.catalog.touch(keys, conversation_tokens)
        if self.disk:
            self._writer.submit(self.disk.touch, keys, conversation_tokens)

    def store(
        self, wanted: list[Entry], export: Callable[[Entry], bytes], conversation_tokens: int
    ) -> Iterator[None]:
        """Store the entries that are missing, and yield after each."""
        self.touch(wanted, conversation_tokens)
        on_disk = self.disk and self.disk.query(lambda c: {e.key for e in wanted if c.covers(e)})
        on_disk = on_disk or set()
        # A restore stops at the first damaged block, so those after it are unchecked.
        for suspect in dropwhile(lambda entry: entry.key not in self._damaged, wanted):
            on_disk.discard(suspect.key)
            if self.disk:
                self._writer.submit(self.disk.discard, suspect)
            self._damaged.discard(suspect.key)
        ram_has_room = self.ram.budget > 0
        for entry in wanted:
            for_ram = ram_has_room and not self.ram.catalog.covers(entry)
            for_disk = self.disk is not None and entry.key not in on_disk
            if not (for_ram or for_disk):
                continue
            blob = self.ram.read(entry) or export(entry)
            if self.disk and for_disk:
                self._write_behind(self.disk, entry, blob, conversation_tokens)
            displaced = self.ram.write(entry, blob, conversation_tokens) if for_ram else []
            if self.ram.read(entry) is None:
                ram_has_room = ram_has_room and (entry.is_checkpoint or not for_ram)
                displaced.append(entry.key)
            # A blob waits for the disk only while RAM holds it, so the backlog is within budget.
            for key in displaced:
                if write := self._unwritten.get(key):
                    write.result()
            yield

    def close(self) -> None:
        self._writer.shutdown()

    def _write_behind(self, disk: DiskTier, entry: Entry, blob: bytes, tokens: int) -> None:
        key = entry.key
        if key not in self._unwritten:
            self._unwritten[key] = write = self._writer.submit(disk.write, entry, blob, tokens)
            write.add_done_callback(lambda _: self._unwritten.pop(key))

    def _ask(self, question: Callable[[Catalog], T]) -> list[T | None]:
        return [question(self.ram.catalog), self.disk.query(question) if self.disk else None]
