"""Compares renderings piece by piece, so that no marker or word is cut in half."""

import re
from collections.abc import Iterable

MARKER = r"<[^<>\s$]+>|\[/?[A-Z_]+\]"
PIECE = re.compile(rf"\$[a-z]+|{MARKER}|\w+|.", re.DOTALL)


def shared_start(*texts: str) -> str:
    return "".join(_shared(PIECE.findall(text) for text in texts))


def shared_end(*texts: str) -> str:
    return "".join(reversed(_shared(PIECE.findall(text)[::-1] for text in texts)))


def _shared(sequences: Iterable[list[str]]) -> list[str]:
    shared = []
    for first, *others in zip(*sequences, strict=False):
        if any(other != first for other in others):
            break
        shared.append(first)
    return shared
