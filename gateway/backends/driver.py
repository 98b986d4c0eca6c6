"""What the router may ask of a backend. There is one driver for each kind of server."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import orjson
from aiohttp import ClientResponse

from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import Json, RequestError
from engine.protocol.settings import SCOPE_HEADER
from gateway.auth.keys import Keyring, User
from gateway.backends import client
from gateway.backends.attempt import Attempt, Candidate
from gateway.backends.backend import Backend
from gateway.backends.tokenizers import Tokenizer
from gateway.request.calls import Call
from gateway.request.template_rules import TemplateRules
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Holder, Matches
from gateway.state.opening import State


class PlaceAgainError(Exception):
    """Things are not as the plan had them, so the request goes back to the queue."""


@dataclass(frozen=True)
class Surroundings:
    state: State
    keyring: Keyring
    backends: Callable[[], list[Backend]]
    changed: asyncio.Event


class Driver:
    template_rules = TemplateRules()
    embeds = reranks = False
    is_loaded = True
    tokenizer: Tokenizer | None = None
    can_be_deterministic = False
    trims_prompts = False
    reports_blocks = False
    """It says which blocks it holds. For any other, the gateway notes what it has sent there."""
    shares_running_prompts = False

    def __init__(self, backend: Backend, surroundings: Surroundings) -> None:
        self.backend = backend
        self.surroundings = surroundings
        self.index, self.ledger = surroundings.state.index, surroundings.state.ledger
        self.statistics: dict[str, float] = {}
        self._has_probed = False

    # From its first answer until it is gone.

    @property
    def is_probed(self) -> bool:
        return self._has_probed

    @property
    def wants_probing(self) -> bool:
        return not self.is_probed

    async def probe(self) -> None:
        """Try the server out. It gets no request meanwhile, nor until `is_probed`."""
        self._has_probed = True

    def keep_watching(self, on_lost: Callable[[], None]) -> None:
        """Called at each check that finds the server well."""

    def stop_watching(self) -> None:
        pass

    async def save_cache(self) -> None:
        """It is idle, and about to be let go."""

    # What it can do.

    @property
    def is_shared(self) -> bool:
        """Whether keys of several scopes may use it."""
        return self.backend.team is None and self.surroundings.keyring.has_many_scopes

    def can_serve(self, call: Call) -> bool:
        """If not, it gets the call only if no backend can, and then says why itself."""
        return True

    def refusal(self, user: User, call: Call) -> RequestError | None:
        return None

    def is_worth_warming(self, scope: str) -> bool:
        """False if one more scope there would cost the others their cache."""
        return True

    # Where a request should go.

    def owners(self) -> list[str]:
        """The owners in the index whose blocks this backend may be able to use."""
        return [self.backend.owner]

    def peers(self) -> list[Backend]:
        """The backends, this one among them, whose conversations it can take over."""
        return [self.backend]

    def leases(self) -> list[str]:
        return []

    def has_room(self, leased: Collection[str]) -> bool:
        return self.backend.load.active < self.backend.profile.slots

    def fits_pool(self, candidate: Candidate, running: Collection[Attempt]) -> bool:
        """Whether its KV has room for the request beside those that are `running` there."""
        return True

    def is_backlogged(self, candidate: Candidate) -> bool:
        return False

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        return matches

    def hand_over_seconds(self, tokens: int) -> float | None:
        """The time to save an idle slot for another server to restore. None if it cannot."""
        return None

    def is_about_to_offer(
        self, candidate: Candidate, shared: dict[Attempt, int], leased: Collection[str], blocks: int
    ) -> bool:
        """Whether a short wait will bring a clearly longer match than `blocks`."""
        return False

    # One request.

    async def ask(self, path: str, body: Json) -> Any:
        """For the routes of its tokenizer and its template, which need no slot."""
        return await self.backend.post(path, body)

    def reserve(self, attempt: Attempt, leased: Collection[str]) -> None:
        """Called as the request leaves the queue, before any other can be placed."""

    @asynccontextmanager
    async def hold(self, attempt: Attempt) -> AsyncIterator[None]:
        """Surrounds the request itself. Fills in the reservation, and reads the outcome."""
        yield

    async def answer(self, attempt: Attempt) -> Any:
        """The reply to a call that does not stream, as the engine would give it."""
        async with self.send(attempt) as response:
            return await client.read_json(response, keeps_bulk=True)

    @asynccontextmanager
    async def stream(self, attempt: Attempt) -> AsyncIterator[client.Arrivals]:
        """Entered once the backend has accepted the call."""
        async with self.send(attempt) as response:
            await client.expect_stream(response)
            yield client.read_events(response)

    def send(
        self, attempt: Attempt, headers: dict[str, str] | None = None, fields: Json | None = None
    ) -> AbstractAsyncContextManager[ClientResponse]:
        call, profile = attempt.ticket.call, self.backend.profile
        added = {"model": profile.remote_model} | attempt.reservation.fields
        data = orjson.dumps(call.body | (fields or {}) | added)
        headers = {SCOPE_HEADER: attempt.ticket.user.scope} | (headers or {})
        return self.backend.client.open(
            "POST", call.path, data, headers=headers, query=profile.routing
        )

    def translate_reply(self, result: Json) -> None:
        """Put a reply, or a chunk of one, in llama-server's words."""

    def unreserve(self, attempt: Attempt) -> None:
        pass

    # What operators are shown.

    def summary(self) -> str:
        return ""

    def advice(self) -> str:
        """What the operator loses by the way that the server was started, and the fix."""
        return ""

    def tuning(self) -> str:
        """The smaller gains, which only `doctor` mentions."""
        return ""

    async def try_exchange(self, reader: "Driver") -> str:
        """Whether another backend of the model can use this one's KV. Empty if none should."""
        return ""

    def reused_by_tier(self, attempt: Attempt) -> dict[str, int]:
        """Adds up to the cached tokens that the client was told of."""
        source, cached = attempt.candidate.source, attempt.outcome.usage.cached
        is_file = attempt.candidate.lender or (source and source.kind in ("file", "preamble"))
        return {"file" if is_file else "upstream": cached} if cached else {}

    async def refresh_statistics(self) -> None:
        pass

    async def describe_cache(self, running: Collection[Attempt]) -> Json:
        """From what the gateway sent there, since asking for `/slots` wakes a sleeping server."""
        places = self.index.owners.get(self.backend.owner, {})
        numbers = range(self.backend.profile.slots)
        busy = {one.reservation.slot: one for one in running}
        # Where the server picks the slot, only the number of busy ones is known.
        unnamed = (one for one in running if one.reservation.slot is None)
        busy |= dict(zip([n for n in numbers if n not in busy], unnamed, strict=False))

        def slot(number: int) -> Json:
            if attempt := busy.get(number):
                return {"is_busy": True, "tokens": attempt.fingerprint.tokens}
            blocks = places.get(Holder(self.backend.owner, "slot", str(number)).place, ())
            return {"is_busy": False, "tokens": len(blocks) * BLOCK_TOKENS}

        return {"slots": [*map(slot, numbers)]}
