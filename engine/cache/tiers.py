"""A list of block stores, nearest first, used as one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import dropwhile
from typing import NamedTuple

from engine.cache.stores.catalog import Catalog, Entry
from engine.cache.stores.store import BlockStore
from engine.protocol.blocks import BLOCK_TOKENS, BlockHash, chain
from engine.protocol.tokens import Tokens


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
    def __init__(self, stores: Sequence[BlockStore]) -> None:
        self.stores = stores
        self._damaged: set[BlockHash] = set()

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

        for store in self.stores:
            store.query(extend)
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

        latest = (store.query(search) for store in self.stores)
        return max(filter(None, latest), key=lambda found: found.end, default=None)

    def read(self, entry: Entry) -> tuple[str, bytes | memoryview] | None:
        """The name of the nearest store that has the entry, and its bytes."""
        found = ((store.name, blob) for store in self.stores if (blob := store.read(entry)))
        return next(found, None)

    def discard(self, entry: Entry) -> None:
        """Forget an entry that would not load, even if a store cannot be changed."""
        self._damaged.add(entry.key)
        for store in self.stores:
            store.discard(entry)

    def touch(self, used: list[Entry], conversation_tokens: int) -> None:
        for store in self.stores:
            store.touch([entry.key for entry in used], conversation_tokens)

    def store(
        self, wanted: list[Entry], export: Callable[[Entry], bytes], conversation_tokens: int
    ) -> Iterator[None]:
        """Give each store the entries that it lacks, and yield after each entry."""
        self.touch(wanted, conversation_tokens)
        held = {store: store.query(partial(_covered, wanted)) or set() for store in self.stores}
        # A restore stops at the first damaged block, so those after it are unchecked.
        for suspect in dropwhile(lambda entry: entry.key not in self._damaged, wanted):
            self._damaged.discard(suspect.key)
            for store in self.stores:
                held[store].discard(suspect.key)
                store.discard(suspect)
        for entry in wanted:
            if not (takers := [store for store in held if entry.key not in held[store]]):
                continue
            blob = self.in_memory(entry) or export(entry)
            displaced: list[BlockHash] = []
            for store in takers:
                if (victims := store.write(entry, blob, conversation_tokens)) is None:
                    del held[store]  # it would refuse the later blocks too
                displaced += victims or ()
            # A blob waits to be written only while RAM holds it, so the backlog is within budget.
            for store in self.stores:
                store.finish_writing(
                    displaced if self.in_memory(entry) else [*displaced, entry.key]
                )
            yield

    def in_memory(self, entry: Entry) -> bytes | None:
        return next(filter(None, (store.in_memory(entry) for store in self.stores)), None)


def _covered(wanted: list[Entry], catalog: Catalog) -> set[BlockHash]:
    return {entry.key for entry in wanted if catalog.covers(entry)}
