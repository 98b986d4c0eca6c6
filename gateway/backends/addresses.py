"""The machines behind a host name, such as the pods of a Kubernetes headless service."""

import asyncio
import ipaddress
import socket
from contextlib import suppress

from yarl import URL


def may_change(url: str) -> bool:
    host = URL(url).host or ""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host != "localhost"
    return False


async def resolve(url: str) -> set[str]:
    """Empty for a fixed address. Only one family counts, since a machine may have both."""
    for family in (socket.AF_INET, socket.AF_INET6) if may_change(url) else ():
        with suppress(OSError):
            found = await asyncio.get_running_loop().getaddrinfo(URL(url).host, None, family=family)
            return {str(entry[4][0]) for entry in found}
    return set()
