"""What a URL says of a plain Redis, a Sentinel service or a Cluster."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Redis
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from engine.protocol.errors import StartupError

Address = tuple[str, int]
Options = dict[str, Any]

DEFAULT_PORTS = {"": 6379, "cluster": 6379, "sentinel": 26379}
FORMS = (
    "redis://[user:password@]host:port[/db], rediss:// or unix://, "
    "redis+sentinel://host:port,host:port/service or redis+cluster://host:port,host:port"
)


@dataclass(frozen=True)
class RedisUrl:
    label: str
    """For logs and errors."""
    topology: str
    seeds: list[Address]
    """The sentinels or the cluster's nodes, which know where the primary is."""
    service: str
    options: Options = field(repr=False)
    seed_options: Options = field(repr=False)

    def without_secrets(self, text: str) -> str:
        """A server may quote the command that it refuses."""
        for name, value in (*self.options.items(), *self.seed_options.items()):
            if name.endswith("password") and value:
                text = text.replace(value, "***")
        return text


def client(options: Options, address: Address | None = None) -> Any:
    # We set the time limits. The library's own can swallow a cancellation on Python 3.11.
    # The one retry replaces a connection that has died while idle. The scripts allow for it.
    defaults: Options = {"retry": Retry(NoBackoff(), 1), "socket_timeout": None}
    node: Options = {"host": address[0], "port": address[1]} if address else {}
    return Redis(**defaults | options | node)


def parse(url: str) -> RedisUrl:
    try:
        return _parse(url.strip())
    except (ValueError, TypeError):  # whose text may quote a part of the password
        raise StartupError(
            f"The Redis URL is not valid. Its forms are {FORMS}. Options after the ? are those of "
            "redis-py, and special characters in a password must be percent-encoded."
        ) from None


def _parse(url: str) -> RedisUrl:
    parts = urlsplit(url if re.match(r"[\w+]+://", url) else f"redis://{url}")
    scheme, _, topology = parts.scheme.partition("+")
    login, at, hosts = parts.netloc.rpartition("@")
    is_login_cut_short = re.search(r"^[^=]*@", parts.query) or (hosts and "@" in parts.path)
    if topology not in DEFAULT_PORTS or parts.fragment or is_login_cut_short:
        raise ValueError
    service, path, seeds = "", parts.path, []
    if topology == "sentinel":
        service, _, path = path.strip("/").partition("/")
        if not service:
            raise StartupError("The Redis URL is not valid: it must end in the service's name.")
        path = f"/{path}"
    for host in hosts.split(",") if topology else ():
        seed = urlsplit(f"//{host}")
        seeds.append((seed.hostname or "localhost", seed.port or DEFAULT_PORTS[topology]))
    first = hosts.partition(",")[0] if topology else hosts
    options: Options = dict(parse_url(f"{scheme}://{login}{at}{first}{path}?{parts.query}"))
    options.pop("connection_class", None)
    if scheme == "unix":
        options["unix_socket_path"] = options.pop("path", None)
    options["ssl"] = scheme == "rediss"
    seed_options = options
    if topology == "sentinel":
        seed_options = {name: value for name, value in options.items() if name.startswith("ssl")}
        for name in ("username", "password"):
            seed_options[name] = options.pop(f"sentinel_{name}", None)
    client(options)  # refuses an unknown option
    return RedisUrl(hosts + parts.path, topology, seeds, unquote(service), options, seed_options)
