"""Names for token prefixes. The engine's tiers and the gateway's index both use them."""

from collections.abc import Sequence
from typing import NewType

import orjson
from xxhash import xxh3_128_digest

from engine.protocol.adapters import in_effect
from engine.protocol.errors import Json
from engine.protocol.tokens import Tokens

BLOCK_TOKENS = 64
HASH_BYTES = 16

BlockHash = NewType("BlockHash", bytes)
"""Stands for every token from the start of a prompt to the end of one block."""

Chain = list[BlockHash]


def root_hash(
    model: str,
    scope: str,
    request: Json | None = None,
    adapters: Sequence[tuple[str, float]] | None = None,
) -> BlockHash:
    """The empty prefix. Prompts share KV only if they start from the same one.

    `adapters` are those that a worker has loaded. Another server's are not known, so there the
    request's own spelling stands for them.
    """
    fields = request or {}
    is_deterministic = fields.get("deterministic") is True
    root = BlockHash(xxh3_128_digest(orjson.dumps([model, scope, is_deterministic])))
    used = fields.get("lora") if adapters is None else [*map(list, in_effect(adapters, fields))]
    return link(root, orjson.dumps(used)) if used else root


def link(parent: BlockHash, content: bytes) -> BlockHash:
    return BlockHash(xxh3_128_digest(parent + content))


def chain(root: BlockHash, tokens: Tokens) -> Chain:
    """The hash of each whole block of `tokens`."""
    data = tokens.tobytes()
    step = BLOCK_TOKENS * tokens.itemsize
    hashes, parent = [], root
    for end in range(step, len(data) + 1, step):
        parent = link(parent, data[end - step : end])
        hashes.append(parent)
    return hashes


def pack(hashes: Chain) -> str:
    return b"".join(hashes).hex()


def unpack(packed: str) -> Chain:
    data = bytes.fromhex(packed)
    return [BlockHash(data[at : at + HASH_BYTES]) for at in range(0, len(data), HASH_BYTES)]
