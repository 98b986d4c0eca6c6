"""Nothing can keep scopes apart in such a server's cache, so the first scope to use it keeps it."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from engine.protocol.errors import Json, RequestError
from gateway.auth.keys import User
from gateway.backends.affinity import Affinity
from gateway.backends.attempt import Attempt
from gateway.backends.backend import Backend
from gateway.backends.driver import Driver, PlaceAgainError, Surroundings
from gateway.backends.generic import thinking
from gateway.request.calls import Call
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Matches


class GenericDriver(Driver):
    def __init__(self, backend: Backend, surroundings: Surroundings) -> None:
        super().__init__(backend, surroundings)
        self._affinity = Affinity(backend.owner, self.index)
        self._applicants: list[str] = []
        self._record = f"{backend.lasting_name}|applicants"

    async def probe(self) -> None:
        self._applicants = await self.ledger.enrol(self._record)
        await super().probe()

    def refusal(self, user: User, call: Call) -> RequestError | None:
        if not (self.is_shared and call.reuses_cache) or self._tenant == user.scope:
            return None
        server = f"The server of {self.backend.profile.model} cannot keep teams' caches apart"
        if self._tenant:
            fix = "Its operator can reserve it for a team, with `team` in its [[upstream]]"
            return RequestError(f"{server}, and another team uses it. {fix}.", status=403)
        if not self.ledger.presence.is_current:
            message = f"{server}, and without Redis it is not known whether another team uses it."
            return RequestError(message, status=503, retry_after=5)
        return None

    def is_worth_warming(self, scope: str) -> bool:
        return not self.is_shared or self._tenant == scope

    def summary(self) -> str:
        return "routed by its messages, since it has no tokenizer to ask"

    def advice(self) -> str:
        if not self.is_shared:
            return ""
        return (
            "It cannot keep scopes apart, so it serves the first scope that uses it and refuses "
            "the others. To choose that scope, set `team` in its [[upstream]]."
        )

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        return self._affinity.usable(matches)

    @asynccontextmanager
    async def hold(self, attempt: Attempt) -> AsyncIterator[None]:
        user, call = attempt.ticket.user, attempt.ticket.call
        if call.reuses_cache and user.scope and self._tenant != user.scope:
            self._applicants = await self.ledger.enrol(self._record, user.scope)
            if self.refusal(user, call):
                raise PlaceAgainError
        attempt.reservation.fields |= thinking.request_fields(call, self.backend.profile.vendor)
        match call.body:  # not all of them take a name, and with one tool a mode says the same
            case {
                "tools": [{"function": {"name": only}}],
                "tool_choice": {"function": {"name": named}},
            } if only == named:
                attempt.reservation.fields["tool_choice"] = "required"
        with self._affinity.running(attempt):
            yield

    def translate_reply(self, result: Json) -> None:
        thinking.rename_in_reply(result)

    @property
    def _tenant(self) -> str | None:
        """A scope whose keys have all been revoked gives the server up."""
        scopes = {user.scope for user in self.surroundings.keyring.users()}
        return next((scope for scope in self._applicants if scope in scopes), None)
