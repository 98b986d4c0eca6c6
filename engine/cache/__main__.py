"""`python -m engine.cache stats|clear CACHE_DIR`, for the `warmslot cache` commands."""

import sys
from collections import Counter
from pathlib import Path

from engine.cache.stores.catalog import Catalog
from engine.cache.stores.disk import DiskStore
from engine.protocol.machine import size_in_words


def main(command: str, cache_dir: str) -> None:
    disk = DiskStore(Path(cache_dir), budget=0)
    if command == "stats":
        held = Counter(disk.query(Catalog.summary))
        print(f"{disk.folder}: {size_in_words(held['bytes'])}")
        print(", ".join(f"{held[unit]:,} {unit}" for unit in ("tokens", "blocks", "checkpoints")))
    elif disk.folder.exists() and not disk.tidy():
        sys.exit(f"warmslot: Cannot clear {disk.folder}.")
    else:
        print(f"Cleared {disk.folder}")


if __name__ == "__main__":
    main(*sys.argv[1:])
