"""How much memory a parsed request takes, for the caches that keep parts of one."""

BYTES_PER_VALUE = 128
BYTES_PER_CHARACTER = 4  # one emoji makes Python store a whole string that wide


def parsed_bytes(json: bytes) -> int:
    """At most. Each value follows one of these three characters."""
    return BYTES_PER_CHARACTER * len(json) + BYTES_PER_VALUE * sum(map(json.count, b",[{"))
