"""Who is asking. Keys come from the config file, which is read again whenever it changes."""

import hashlib
import logging
import secrets
from dataclasses import dataclass
from pathlib import Path

import orjson

from engine.protocol.errors import RequestError, StartupError
from gateway.config import loading
from gateway.config.settings import Key, Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class User:
    name: str
    scope: str
    """Requests share cached text only within one scope."""
    team: str | None = None
    is_admin: bool = False
    weight: float = 1.0
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None

    @property
    def is_observer(self) -> bool:
        """An admin key of no team is usually there only to read the metrics."""
        return self.is_admin and not self.team


ANONYMOUS = User("anonymous", scope="", is_admin=True)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def scope_of(*, team: str | None, name: str = "") -> str:
    return digest(f"team:{team}" if team else f"key:{name}")[:32]


class Keyring:
    def __init__(self, settings: Settings, file: Path | None) -> None:
        self.is_locked = False
        """Once there have been keys, an emptied file must not open the gateway to everyone."""
        self._file = file
        self._version = self._file_version()
        self._fixed = [
            Key(name="default" if number == 1 else f"default-{number}", key=key, admin=True)
            for number, key in enumerate(settings.api_keys(), 1)
        ]
        self._users: dict[str, User] = {}
        self._scopes = set() if settings.keys or self._fixed else {ANONYMOUS.scope}
        self.asking_scopes = set(self._scopes)
        """All that there have been, except observers'."""
        self._install(settings.keys)

    @property
    def has_many_scopes(self) -> bool:
        """Whether a server's cache may hold text of more than one scope."""
        return len(self._scopes) > 1

    def users(self) -> list[User]:
        return list(self._users.values()) if self.is_locked else [ANONYMOUS]

    def identify(self, *presented: str) -> User:
        self.refresh()
        if not self.is_locked:
            return ANONYMOUS
        for secret in presented:
            if user := self._users.get(digest(secret)):
                return user
        problem = "This API key is not valid." if any(presented) else "An API key is required."
        raise RequestError(problem, status=401, code="invalid_api_key")

    def refresh(self) -> None:
        if (version := self._file_version()) == self._version:
            return
        self._version = version
        try:
            self._install(loading.load(self._file, {}).keys)
        except StartupError as error:
            log.warning("keeping the old keys: %s", error)

    def _install(self, keys: list[Key]) -> None:
        users = {_digest_of(key): _user(key) for key in [*self._fixed, *keys]}
        if len({user.name for user in users.values()}) < len(self._fixed) + len(keys):
            raise StartupError("keys: two keys have the same secret or the same name")
        self._users = users
        self._scopes |= {user.scope for user in users.values()}
        self.asking_scopes |= {user.scope for user in users.values() if not user.is_observer}
        self.is_locked |= bool(users)

    def _file_version(self) -> tuple[int, ...] | None:
        try:
            status = self._file.stat() if self._file else None
        except OSError:
            return None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def add(file: Path, **fields: str | int | float | bool) -> str:
    """Append a new key's hash to the config file, and return the key."""
    secret = f"ws-{secrets.token_urlsafe(32)}"
    values = fields | {"key_sha256": digest(secret)}
    # JSON's strings, numbers and booleans are also TOML's.
    table = "".join(f"{name} = {orjson.dumps(value).decode()}\n" for name, value in values.items())
    table = f"\n[[keys]]\n{table}"
    loading.load(file, {}, text=(loading.read_text(file) if file.exists() else "") + table)
    file.touch(mode=0o600)
    with file.open("a", encoding="utf-8") as stream:
        stream.write(table)
    return secret


def _digest_of(key: Key) -> str:
    return digest(key.key.get_secret_value().strip()) if key.key else (key.key_sha256 or "").lower()


def _user(key: Key) -> User:
    scope = scope_of(team=key.team, name=key.name)
    limits = (key.weight, key.max_concurrent, key.tokens_per_minute)
    return User(key.name, scope, key.team, key.admin, *limits)
