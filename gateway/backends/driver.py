"""What the router may ask of a backend. There is one driver for each kind of server."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass

from engine.protocol.errors import Json, RequestError
from gateway.auth.keys import Keyring, User
from gateway.backends.attempt import Placement
from gateway.backends.backend import Backend
from gateway.request.calls import Call
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Matches
from gateway.state.opening import State

LATE_SYSTEM_CHAT = [
    {"role": role, "content": f"probe{number}"}
    for number, role in enumerate(("system", "user", "assistant", "user", "system"))
]


class PlaceAgainError(Exception):
    """Things are not as the plan had them, so the request goes back to the queue."""


@dataclass(frozen=True)
class Surroundings:
    state: State
    keyring: Keyring
    backends: Callable[[], list[Backend]]


class Driver:
    takes_late_system = True
    embeds = False
    is_loaded = True

    def __init__(self, backend: Backend, surroundings: Surroundings) -> None:
        self.backend = backend
        self.surroundings = surroundings
        self.index, self.ledger = surroundings.state.index, surroundings.state.ledger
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

    # What it can do.

    @property
    def is_shared(self) -> bool:
        """Whether keys of several scopes may use it."""
        return self.backend.team is None and self.surroundings.keyring.has_many_scopes

    def refusal(self, user: User, call: Call) -> RequestError | None:
        return None

    def is_worth_warming(self, scope: str) -> bool:
        """False if one more scope there would cost the others their cache."""
        return True

    def summary(self) -> str:
        return ""

    def advice(self) -> str:
        """What the operator loses by the way that the server was started, and the fix."""
        return ""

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

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        return matches

    def hand_over_seconds(self, tokens: int) -> float | None:
        """The time to save an idle slot for another server to restore. None if it cannot."""
        return None

    def is_about_to_offer(
        self, offer: Placement, flights: dict[Placement, int], leased: Collection[str], blocks: int
    ) -> bool:
        """Whether a short wait will bring a clearly longer match than `blocks`."""
        return False

    # One request.

    def reserve(self, placement: Placement, leased: Collection[str]) -> None:
        """Called as the request leaves the queue, before any other can be placed."""

    @asynccontextmanager
    async def hold(self, placement: Placement) -> AsyncIterator[None]:
        """Surrounds the request itself. Sets `placement.fields`, and reads its usage afterwards."""
        yield

    def on_progress(self) -> None:
        """A request has been prepared, or has begun to reply."""

    def translate_reply(self, result: Json) -> None:
        """Put a reply, or a chunk of one, in llama-server's words."""

    def unreserve(self, placement: Placement) -> None:
        pass


async def takes_late_system(backend: Backend) -> bool:
    """Templates refuse such a message, drop it, or move it to the top."""
    try:
        prompt = (await backend.post("/apply-template", {"messages": LATE_SYSTEM_CHAT}))["prompt"]
    except RequestError:
        return False
    return bool(prompt.find("probe4") > prompt.find("probe3"))
