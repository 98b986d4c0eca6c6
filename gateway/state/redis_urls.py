"""From a URL to a client of plain Redis, Sentinel or Cluster."""

from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException

from engine.protocol.errors import StartupError


def connect(url: str) -> Any:
    """`redis://`, `rediss://` and `unix://`, and the first two with `+sentinel` or `+cluster`."""
    scheme, separator, rest = url.strip().partition("://")
    scheme, rest = (scheme, rest) if separator else ("redis", scheme)
    scheme, _, topology = scheme.partition("+")
    url = f"{scheme}://{rest}"
    # We set the time limits. The library's own can swallow a cancellation on Python 3.11.
    options: dict[str, Any] = {"retry": Retry(NoBackoff(), 1), "socket_timeout": None}
    try:
        if topology == "sentinel":
            return _sentinel_client(url, options)
        if topology == "cluster":
            return RedisCluster.from_url(url, **options)
        if not topology:
            return Redis.from_url(url, **options)
        raise ValueError("after the + comes sentinel or cluster")
    except (ValueError, TypeError, RedisClusterException) as error:
        raise StartupError(f"The Redis URL is not valid: {error}") from None


def _sentinel_client(url: str, options: dict[str, Any]) -> Any:
    """The form is `[user:password@]host:port,host:port/service[/db]`."""
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path.strip("/").partition("/")
    if not service:
        raise ValueError("a Sentinel URL ends in the service's name")
    master: dict[str, Any] = dict(
        parse_url(parts._replace(netloc=f"{login}{at}master", path=f"/{database}").geturl())
    )
    del master["host"]
    if master.pop("connection_class", None):
        master["ssl"] = True
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    tls = {key: value for key, value in master.items() if key.startswith("ssl")}
    watching = (
        tls | options | {"password": master.pop("sentinel_password", None), "socket_timeout": 0.5}
    )
    sentinel = Sentinel(
        [(a.hostname or "", a.port or 26379) for a in addresses], sentinel_kwargs=watching
    )
    return sentinel.master_for(unquote(service), **options | master)


def without_secrets(url: str) -> str:
    return url.rpartition("@")[2].rpartition("://")[2].partition("?")[0]
