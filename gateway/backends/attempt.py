"""A request on its way through the queue, and the place that it is given."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

import orjson
from aiohttp import ClientResponse

from engine.protocol.errors import Json
from engine.protocol.settings import SCOPE_HEADER
from gateway.auth.keys import User
from gateway.backends.backend import Backend
from gateway.request.calls import Call
from gateway.request.conversation import Outline
from gateway.request.usage import Usage
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Holder, Matches, RemoteMatches


@dataclass(eq=False)
class Ticket:
    user: User
    model: str
    call: Call
    outline: Outline | None
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    """By the identity of each build of the model, since each has its own tokens and hashes."""
    remote_matches: dict[str, RemoteMatches] = field(default_factory=dict)
    leased: frozenset[str] = frozenset()
    """What other replicas had leased at the moment of the remote_matches."""
    looked_up: float = 0.0
    only_at: Backend | None = None
    failed_at: set[str] = field(default_factory=set)
    arrived: float = field(default_factory=time.monotonic)
    stranded_since: float | None = None
    may_move: bool = True
    """Whether its conversation may be fetched from another server's slot."""
    primed: int = 0
    """Tokens that were computed ahead of it, in an attempt that was then given up."""
    placed: "asyncio.Future[Placement]" = field(init=False)

    @property
    def may_reuse(self) -> bool:
        return self.call.body.get("cache_prompt") is not False

    @property
    def is_opening(self) -> bool:
        return self.outline is not None and "assistant" not in self.outline.roles


@dataclass(eq=False)
class Placement:
    ticket: Ticket
    backend: Backend
    fingerprint: Fingerprint
    matches: Matches
    source: Holder | None
    """Where the best usable prefix is."""
    predicted: int
    """How many tokens that is expected to save."""
    best_anywhere: int = 0
    lender: Backend | None = None
    """Another server, if `source` is an idle slot there."""
    handed_over: "asyncio.Task[Holder | None] | None" = None
    """The file that the lender saves that slot in."""
    slot: int | None = None
    fields: Json = field(default_factory=dict)
    """What the backend must be told on top of the call."""
    usage: Usage = field(default_factory=Usage)
    started: float = field(default_factory=time.monotonic)
    is_preparing: bool = False
    """Its slot is being saved, restored or primed, so others' prefixes may be about to appear."""
    is_prefilling: bool = True
    cells: int = 0
    """The pool space that it needs beyond what it shares with running requests."""
    chunks: int = 0
    is_refused: bool = False
    on_progress: Callable[[], None] = lambda: None

    @property
    def matched(self) -> int:
        return self.matches[self.source] if self.source else 0

    @property
    def to_compute(self) -> int:
        return self.fingerprint.tokens - self.predicted

    @property
    def body(self) -> Json:
        return self.ticket.call.body | {"model": self.backend.profile.remote_model} | self.fields

    def send(
        self, headers: dict[str, str] | None = None
    ) -> AbstractAsyncContextManager[ClientResponse]:
        path, data = self.ticket.call.path, orjson.dumps(self.body)
        headers = {SCOPE_HEADER: self.ticket.user.scope} | (headers or {})
        query = self.backend.profile.routing
        return self.backend.client.open("POST", path, data, headers=headers, query=query)

    def prepared(self) -> None:
        if self.is_preparing:
            self.is_preparing = False
            self.on_progress()

    def prefilled(self) -> None:
        if self.is_prefilling:
            self.is_prefilling = False
            self.backend.load.end_prefill()
            self.on_progress()
