"""A list of block stores, nearest first, used as one."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import dropwhile
from typing import NamedTuple

from engine.cache.stores.catalog import Catalog, Claim, Entry
from engine.cache.stores.ram import RamStore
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
        self.ram = next((store for store in stores if isinstance(store, RamStore)), None)
        self.lasting = [store for store in stores if store.shared_as]
        self._damaged: set[BlockHash] = set()
        self._fetched: dict[Entry, bytes] = {}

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

        # A prompt's blocks may change places several times. Each is asked until none adds any.
        places = self._places()
        unasked = deque(places)
        while unasked:
            place, count = unasked.popleft(), len(found)
            place.query(extend)
            if len(found) > count:
                unasked = deque(other for other in places if other is not place)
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

        latest = (place.query(search) for place in self._places())
        return max(filter(None, latest), key=lambda found: found.end, default=None)

    def read(self, entry: Entry) -> tuple[str, bytes | memoryview] | None:
        """The name of the nearest store that has the entry, and its bytes."""
        if self.ram and (fetched := self._fetched.get(entry)):
            return self.ram.name, fetched
        found = ((place.name, blob) for place in self._places() if (blob := place.read(entry)))
        return next(found, None)

    def read_shorter(self, block: Entry) -> tuple[int, bytes | memoryview] | None:
        """The end and the bytes of the partial block on disk that `block` has grown from."""
        for place in (place for store in self.lasting for place in store.places):
            shorter = place.query(lambda catalog: catalog.shorter(block))
            if shorter and shorter.key not in self._damaged and (blob := place.read(shorter)):
                return shorter.end, blob
        return None

    def pin(self, keys: set[BlockHash]) -> None:
        """Keep these in RAM, and no longer those of the last call."""
        if self.ram:
            self.ram.pinned = keys

    def fetch(self, blocks: list[Entry]) -> None:
        """Take a few blocks out of RAM until the next call, so that others can have their room."""
        held = ((block, self._fetched.get(block) or self.in_memory(block)) for block in blocks)
        self._fetched = {block: blob for block, blob in held if blob}
        self.mark_spare(blocks)

    def mark_spare(self, restored: list[Entry]) -> None:
        if self.ram and restored:
            self.ram.mark_spare(restored)

    def is_behind(self) -> bool:
        return any(store.is_behind() for store in self.stores)

    def discard(self, entry: Entry) -> None:
        """Forget an entry that would not load, even if a store cannot be changed."""
        self._damaged.add(entry.key)
        for store in self.stores:
            store.discard(entry)

    def touch(self, used: list[Entry], conversation_tokens: int) -> None:
        for store in self.stores:
            store.touch([entry.key for entry in used], conversation_tokens)

    def lacking(self, wanted: list[Entry], stores: Sequence[BlockStore]) -> list[Entry]:
        """Those that one of these stores does not have."""
        # A restore stops at the first damaged block, so those after it are unchecked.
        for suspect in dropwhile(lambda entry: entry.key not in self._damaged, wanted):
            self.discard(suspect)
        held = [self._held(store, wanted) for store in stores]
        return [entry for entry in wanted if not all(entry.key in keys for keys in held)]

    def store(self, wanted: list[Entry], export: Callable[[Entry], bytes], claim: Claim) -> None:
        """Give each store the entries that it lacks, in this order."""
        held = {store: self._held(store, wanted) for store in self.stores}
        for entry in wanted:
            if self.ram and not claim.is_spare and entry.key in held.get(self.ram, ()):
                self.ram.keep(entry, claim.conversation_tokens)
            if not (takers := [store for store in held if entry.key not in held[store]]):
                continue
            blob = export(entry)
            self._damaged.discard(entry.key)
            for store in takers:
                if not (store.write(entry, blob, claim) or claim.is_tail_first):
                    del held[store]  # the later blocks are of no use without this one

    def in_memory(self, entry: Entry) -> bytes | None:
        return self.ram.read(entry) if self.ram else None

    def _places(self) -> list[BlockStore]:
        return [place for store in self.stores for place in store.places]

    def _held(self, store: BlockStore, wanted: list[Entry]) -> set[BlockHash]:
        found = (place.query(partial(_covered, wanted)) or () for place in store.places)
        return {key for keys in found for key in keys if key not in self._damaged}


def _covered(wanted: list[Entry], catalog: Catalog) -> set[BlockHash]:
    return {entry.key for entry in wanted if catalog.covers(entry)}
