"""Encrypts an entry of the shelves under a secret that only a client keeps."""

import hashlib
import secrets
from collections.abc import Mapping
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gateway.state.shelves import Entry

NONCE_BYTES = 12


def new_secret() -> str:
    return secrets.token_hex(16)


def derived(secret: str, *purpose: str) -> bytes:
    """32 bytes that say nothing of the secret, or of what it gives for another purpose."""
    words = "\n".join(("warmslot-seal-v1", *purpose, secret))
    return hashlib.blake2b(words.encode(errors="replace"), digest_size=32).digest()


class Seal:
    """An entry's name and key. Both need the secret and the scope, and neither gives the other."""

    def __init__(self, secret: str, scope: str, kind: str) -> None:
        self.name = f"{scope}:{kind}/{derived(secret, 'name', scope, kind)[:16].hex()}"
        self._key = derived(secret, "key", scope, kind)

    def entry(self, text: bytes, parent: "Seal | None" = None) -> Entry:
        nonce = secrets.token_bytes(NONCE_BYTES)
        sealed = nonce + AESGCM(self._key).encrypt(nonce, text, None)
        return Entry(self.name, sealed, parent.name if parent else "")

    def open(self, found: Mapping[str, bytes]) -> bytes | None:
        """None if the entry is not among those found, or has been altered."""
        if sealed := found.get(self.name):
            with suppress(InvalidTag, ValueError):
                return AESGCM(self._key).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None)
        return None
