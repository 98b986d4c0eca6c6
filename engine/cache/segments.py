"""A stored block grows by *segments*, so that the cells already on disk are not written again.

Each is one of llama.cpp's states. All but the first are followed by their length and a mark.
"""

import struct

MARK = b"warmslot-more-v1"
TRAILER = struct.Struct(f"<Q{len(MARK)}s")


def extended(block: bytes | memoryview, segment: bytes) -> bytes:
    return b"".join([block, segment, TRAILER.pack(len(segment), MARK)])


def split(block: bytes | memoryview) -> list[memoryview]:
    rest, later = memoryview(block), []
    while len(rest) > TRAILER.size and rest[-len(MARK) :] == MARK:
        length, _ = TRAILER.unpack(rest[-TRAILER.size :])
        later.append(rest[-TRAILER.size - length : -TRAILER.size])
        rest = rest[: -TRAILER.size - length]
    return [rest, *reversed(later)]
