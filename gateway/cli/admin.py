"""The short commands: `keys add`, `cache stats`, `cache clear` and `warm`."""

import argparse
import asyncio
import sys
from contextlib import suppress
from pathlib import Path

from engine.protocol.errors import RequestError, StartupError
from gateway.auth import keys
from gateway.backends.client import BackendError, Client
from gateway.backends.llama_server import advice
from gateway.backends.local.workers import ask_engine
from gateway.cli.doctor import visiting
from gateway.cli.flags import Commands, command, settings_of
from gateway.config import loading
from gateway.config.settings import Settings, Upstream
from gateway.http import warming

DEFAULT_CONFIG = Path("warmslot.toml")
ADVICE_SECONDS = 8
KEY_FIELDS = ("name", "team", "admin", "weight", "max_concurrent", "tokens_per_minute")


def add_commands(commands: Commands) -> None:
    def group(name: str, purpose: str) -> Commands:
        return commands.add_parser(name, help=purpose).add_subparsers(
            required=True, metavar="COMMAND"
        )

    adding = command(group("keys", "Manage API keys."), "add", add_key)
    adding.add_argument("name", help="shown in logs and metrics")
    adding.add_argument("--team", help="keys of one team share their cache")
    adding.add_argument("--admin", action="store_true", help="may see metrics and the dashboard")
    adding.add_argument("--weight", type=float, help="its share under contention; the usual is 1")
    adding.add_argument("--max-concurrent", type=int)
    adding.add_argument("--tokens-per-minute", type=int)

    cache = group("cache", "Look at the disk cache, or empty it.")
    command(cache, "stats", cache_stats, ["cache_dir"])
    command(cache, "clear", cache_clear, ["cache_dir"])

    loading = command(commands, "warm", warm, ["host", "port", "api_key"])
    loading.add_argument(
        "file", type=Path, help="a system prompt, or chat requests in a .json file"
    )
    loading.add_argument("--url", help="the gateway, if not at --host and --port")
    loading.add_argument("--model", dest="model_name", metavar="MODEL")


async def add_key(arguments: argparse.Namespace) -> None:
    """Make a key, print it once, and store only its hash in the config file."""
    file = arguments.config or DEFAULT_CONFIG
    given = {name: getattr(arguments, name) for name in KEY_FIELDS}
    try:
        print(
            keys.add(file, **{k: v for k, v in given.items() if v is not None and v is not False})
        )
    except OSError as error:
        raise StartupError(f"Cannot write {file}: {error.strerror}") from None
    print(f"Added to {file}. The key cannot be shown again.", file=sys.stderr, flush=True)
    for line in await _cost_of_keys(loading.load(file, {})):
        print(line, file=sys.stderr)


async def _cost_of_keys(settings: Settings) -> list[str]:
    """The upstreams on which keys lose the cache."""
    if settings.upstream:
        with suppress(StartupError, TimeoutError):
            async with asyncio.timeout(ADVICE_SECONDS), visiting(settings) as fleet:
                lines = [f"{b.name}: {said}" for b in fleet.backends if (said := b.driver.advice())]
                if lines or not any(endpoint.problem for endpoint in fleet.endpoints):
                    return lines
    elif settings.model:
        return []
    fix = f"{advice.slots_flag('N')} and {advice.FILES_FLAG}"
    return [f"{advice.CANNOT_BE_STEERED} Start any that is an upstream with {fix}."]


async def cache_stats(arguments: argparse.Namespace) -> None:
    """Show what the disk cache holds."""
    print(await ask_engine("engine.cache", "stats", str(settings_of(arguments).cache_dir)))


async def cache_clear(arguments: argparse.Namespace) -> None:
    """Empty the disk cache. Models stay, and running workers carry on."""
    print(await ask_engine("engine.cache", "clear", str(settings_of(arguments).cache_dir)))


async def warm(arguments: argparse.Namespace) -> None:
    """Have a running gateway compute a system prompt and keep it cached."""
    settings = settings_of(arguments)
    bodies = warming.read_prompts(arguments.file.expanduser())
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    try:
        url = Upstream(url=arguments.url or f"{host}:{settings.port}").url
    except ValueError:
        raise StartupError("--url must be an http or https URL.") from None
    gateway = Client(url, key=settings.api_key.get_secret_value() if settings.api_key else None)
    try:
        for body in bodies:
            answer = await gateway.post("/warm", {"model": arguments.model_name} | body)
            for result in answer["warmed"]:
                print(
                    "{backend}: {tokens:,} tokens, of which {cached:,} were cached".format(**result)
                )
    except (BackendError, RequestError) as error:
        raise StartupError(f"Cannot warm through {url}: {error}") from None
    finally:
        await gateway.close()
