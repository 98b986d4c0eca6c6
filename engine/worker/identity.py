"""One name for everything that decides the values in a model's KV cache."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128, xxh3_128_hexdigest

from engine.models.names import shards

KV_VARIABLES = ("LLAMA_ATTN_ROT_DISABLE", "LLAMA_MOE_RANDOM_ROUTING")  # llama.cpp reads them itself


def identity(model: Path, cache_dir: Path, *settings: object) -> str:
    contents = [_digest(shard, cache_dir / "digests") for shard in shards(model)]
    variables = [(name, value) for name in KV_VARIABLES if (value := os.getenv(name, "0")) != "0"]
    return xxh3_128_hexdigest(repr([*contents, *settings, *variables]).encode())


def _digest(file: Path, remembered: Path) -> str:
    """Reading tens of gigabytes takes a while, so it is done once for each version of a file."""
    status = file.stat()
    times = (status.st_mtime_ns, status.st_ctime_ns)
    version = (file.resolve(), status.st_ino, status.st_size, *times)
    memo = remembered / xxh3_128_hexdigest(repr(version).encode())
    with suppress(OSError, ValueError):
        if len(digest := bytes.fromhex(memo.read_text())) == xxh3_128().digest_size:
            return digest.hex()
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, xxh3_128).digest()
    with suppress(OSError):
        remembered.mkdir(mode=0o700, parents=True, exist_ok=True)
        memo.touch(mode=0o600)
        memo.write_text(digest.hex())
    return digest.hex()
