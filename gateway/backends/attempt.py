"""The records of a request on its way to a backend. Each has one writer."""

import asyncio
import time
from dataclasses import dataclass, field

from engine.protocol.errors import Json
from gateway.auth.keys import User
from gateway.backends.backend import Backend
from gateway.request.calls import Call
from gateway.request.conversation import Outline
from gateway.request.usage import Usage
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Holder, Matches, RemoteMatches

GUESS, MOST_GUESSED = 256, 4096  # tokens in a reply


@dataclass(eq=False)
class Ticket:
    """A request in the queue, through all of its attempts. The dispatcher writes it."""

    user: User
    model: str
    call: Call
    outline: Outline | None
    only_at: Backend | None = None
    arrived: float = field(default_factory=time.monotonic)
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)
    """By the identity of each build of the model, since each has its own tokens and hashes."""
    remote_matches: dict[str, RemoteMatches] = field(default_factory=dict)
    leased: frozenset[str] = frozenset()
    """What other replicas had leased when it was last looked up."""
    looked_up: float = 0.0
    failed_at: set[str] = field(default_factory=set)
    stranded_since: float | None = None
    may_move: bool = True
    """Whether its conversation may be fetched from another server's slot."""
    primed: int = 0
    """Tokens that were computed ahead of it, in attempts that were then given up."""
    prepaid: int = 0
    """Tokens that its key's quota has been charged before any attempt."""
    is_suspect: bool = False
    """A worker has died while it had this request."""

    @property
    def further_tokens(self) -> int:
        """An estimate for the completions after the first, which are charged in advance."""
        return (self.call.completions - 1) * min(self.call.reply_limit or GUESS, MOST_GUESSED)

    @property
    def is_opening(self) -> bool:
        return self.outline is not None and "assistant" not in self.outline.roles


@dataclass(frozen=True, eq=False)
class Candidate:
    """What the router expects if a request goes to this backend."""

    ticket: Ticket
    backend: Backend
    fingerprint: Fingerprint
    matches: Matches
    source: Holder | None
    """Where the best usable prefix is."""
    predicted: int
    """How many tokens that is expected to save."""
    cells: int = 0
    """The KV cells that it needs beyond those that it shares with running requests."""
    lender: Backend | None = None
    """Another server, if `source` is an idle slot there."""
    best_anywhere: int = 0

    @property
    def matched(self) -> int:
        return self.matches[self.source] if self.source else 0

    @property
    def to_compute(self) -> int:
        return self.fingerprint.tokens - self.predicted


@dataclass
class Reservation:
    """The request's place on the backend. The driver writes it."""

    slot: int | None = None
    fields: Json = field(default_factory=dict)
    """What the backend must be told on top of the call."""
    primed: int = 0
    """Tokens that were computed ahead of the request, in this attempt and those before it."""
    is_preparing: bool = False
    """Its slot is being saved, restored or primed, so others' prefixes may be about to appear."""
    handed_over: asyncio.Task[Holder | None] | None = None
    """The file that the lender saves its slot in."""
    has_move_failed: bool = False
    is_misplaced: bool = False
    """The backend cannot read the conversation's file, though another may."""


@dataclass
class Outcome:
    """What has come back. Whoever sends the request writes it."""

    usage: Usage = field(default_factory=Usage)
    chunks: int = 0

    @property
    def is_prefilling(self) -> bool:
        return not self.chunks


@dataclass(frozen=True, eq=False)
class Attempt:
    """One try of a request at one backend."""

    candidate: Candidate
    reservation: Reservation = field(default_factory=Reservation)
    outcome: Outcome = field(default_factory=Outcome)
    started: float = field(default_factory=time.monotonic)

    @property
    def ticket(self) -> Ticket:
        return self.candidate.ticket

    @property
    def backend(self) -> Backend:
        return self.candidate.backend

    @property
    def fingerprint(self) -> Fingerprint:
        return self.candidate.fingerprint
