"""A llama-server is driven in one of two ways, and may change from one to the other.

Where its slots keep their contents and can be saved, or where tenants must be kept apart, each
request names a slot. Otherwise the server chooses, since naming one would skip its RAM cache.
"""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

from engine.protocol.errors import Json, RequestError
from gateway.auth.keys import User
from gateway.backends.affinity import Affinity
from gateway.backends.attempt import Attempt, Candidate
from gateway.backends.backend import Backend
from gateway.backends.client import Arrivals
from gateway.backends.driver import Driver, Surroundings
from gateway.backends.llama_server import advice
from gateway.backends.llama_server.answers import embeddings, mistakes
from gateway.backends.llama_server.answers.generation import Generation
from gateway.backends.llama_server.answers.named_tool import NamedTool, follows_schemas
from gateway.backends.llama_server.answers.raw_calls import AS_TEXT, RawCalls
from gateway.backends.llama_server.examination import Examination
from gateway.backends.llama_server.guard import several_completions
from gateway.backends.llama_server.holding import Holding
from gateway.backends.llama_server.preambles import WORTH_PRIMING_BLOCKS
from gateway.backends.llama_server.server import Server
from gateway.backends.llama_server.slot_files import PREAMBLE, Outgrown, SlotFiles
from gateway.backends.llama_server.slots import Slots
from gateway.backends.tokenizers import SegmentTokenizer
from gateway.request.calls import AUDIO, CHAT, EMBEDDINGS, Call
from gateway.request.template_rules import try_template
from gateway.state.fingerprint import Fingerprint
from gateway.state.index import Holder, Matches


class LlamaServerDriver(Driver):
    def __init__(self, backend: Backend, surroundings: Surroundings, outgrown: Outgrown) -> None:
        super().__init__(backend, surroundings)
        self.server = server = Server(backend, surroundings)
        self.slots = Slots(server)
        self._files = SlotFiles(server, surroundings.backends, outgrown)
        self.examination = Examination(server, self.slots)
        self._affinity = Affinity(backend.owner, self.index)
        self.tokenizer = SegmentTokenizer(self.ask)
        self._holding = Holding(self, server, self.slots, self._files, self._affinity)

    @property
    def wants_probing(self) -> bool:
        return self.server.watch.is_outdated or self.examination.is_due

    @property
    def is_probed(self) -> bool:
        return not self.server.watch.is_outdated

    async def probe(self) -> None:
        await self.server.api.find_routes()
        self.embeds, self.reranks = self.server.api.embeds, self.server.api.reranks
        self.server.follows_schemas = await follows_schemas(self.backend.post)
        self.server.raw_calls = await RawCalls.where_needed(self.backend)
        outdated = await self.examination.run()
        for other in self.surroundings.backends():
            if outdated and isinstance(other.driver, LlamaServerDriver):
                other.driver.examination.doubt(outdated)
        for slot in self.slots.numbers if self._names_slots else ():
            await self.slots.recall(slot)
            await self._files.recall(slot, await self.slots.rotation(slot), outdated)
        self.template_rules = await try_template(self.backend.post, self.backend.profile.props)

    def refusal(self, user: User, call: Call) -> RequestError | None:
        server, presence = self.server, self.ledger.presence
        if not server.touches_slots(call):
            return None
        is_cut_off = presence.has_strayed_too_long or (presence.may_stray and not call.generates)
        if server.tenants.must_turn_away(user) or (is_cut_off and server.is_guarded):
            message = "Scopes cannot be kept apart on this server while a gateway has lost Redis."
            return RequestError(message, status=503, retry_after=5)
        if call.path in AUDIO and server.is_guarded:  # it would go to any slot
            return RequestError("Audio needs a server that is reserved for one team.", status=403)
        if (
            call.generates
            and server.tenants.has_many_scopes
            and (param := several_completions(call))
        ):
            message = f"{param}: a server that teams share gives one completion for each request"
            return RequestError(message, param=param)
        return None

    def is_worth_warming(self, scope: str) -> bool:
        return (
            self.server.is_steerable or not self.is_shared or self.server.tenants.has_scope(scope)
        )

    def summary(self) -> str:
        return advice.summary(self.server)

    def advice(self) -> str:
        return advice.shortfall(self.server)

    def tuning(self) -> str:
        return advice.tuning(self.server)

    async def try_exchange(self, reader: Driver) -> str:
        if isinstance(reader, LlamaServerDriver) and reader.server.uses_files:
            return await advice.exchange(self.slots, reader.slots) if self.server.uses_files else ""
        return ""

    def owners(self) -> list[str]:
        return [self.backend.owner, *(self._files.sources() if self.server.uses_files else ())]

    def peers(self) -> list[Backend]:
        neighbours = self._files.neighbours() if self.server.uses_files else ()
        return [other for other in neighbours if self._computes_like(other)] or [self.backend]

    def leases(self) -> list[str]:
        if not self._names_slots:
            return []
        names = (self.slots.lease_name, self.slots.running_mark)
        return [
            self._holding.unnamed,
            *(name(slot) for name in names for slot in self.slots.numbers),
        ]

    def has_room(self, leased: Collection[str]) -> bool:
        if self._names_slots and (
            self._holding.waits_for_unnamed(leased) or not self.slots.free(leased)
        ):
            return False
        return super().has_room(leased)

    def usable(
        self, matches: Matches, fingerprint: Fingerprint, leased: Collection[str]
    ) -> Matches:
        if not self._names_slots:
            return self._affinity.usable(matches)
        if self.server.is_guarded and not self.ledger.presence.is_current:
            return {}
        files = {h: n for h, n in matches.items() if h.owner != self.backend.owner}
        free = map(self.slots.holder, self.slots.free(leased))
        found = {holder: matches[holder] for holder in free if holder in matches}
        if self.server.rewinding.pays:
            # Where a file is as good, a slot with someone else's conversation is left in peace.
            best_file = max(files.values(), default=0)
            return files | {
                h: n for h, n in found.items() if n > best_file or fingerprint.is_own(n)
            }
        whole = (files | found).items()
        return {h: n for h, n in whole if fingerprint.is_own(n) or h.kind == PREAMBLE}

    def hand_over_seconds(self, tokens: int) -> float | None:
        can_save = self.server.uses_files and self._files.has_room_for(tokens)
        return tokens * self._files.seconds_per_token if can_save else None

    def is_about_to_offer(
        self, candidate: Candidate, shared: dict[Attempt, int], leased: Collection[str], blocks: int
    ) -> bool:
        """A slot with a longer match is being saved, or the prompt's preamble is being primed."""
        if not self.server.uses_files:
            return False
        return self.slots.is_saved_elsewhere(candidate, leased, blocks) or any(
            shared.get(attempt, 0) >= blocks + WORTH_PRIMING_BLOCKS
            or candidate.matches.get(self.slots.holder(slot), 0) > blocks
            for slot, attempt in self.slots.reserved.items()
            if attempt.reservation.is_preparing
        )

    def reserve(self, attempt: Attempt, leased: Collection[str]) -> None:
        if not (attempt.ticket.call.generates and self._names_slots):
            return
        candidate, reservation = attempt.candidate, attempt.reservation
        holding = self.index.owners.get(self.backend.owner, {})

        def preference(slot: int) -> tuple[bool, bool, float]:
            holder = self.slots.holder(slot)
            is_empty = holder.place not in holding and holder not in candidate.matches
            return holder != candidate.source, not is_empty, self.slots.last_used.get(slot, 0.0)

        reservation.slot = slot = min(self.slots.free(leased), key=preference, default=None)
        if slot is None:  # the last moment of a spell without Redis has just passed
            return
        reservation.is_preparing = True
        self.slots.reserved[slot] = attempt
        lender = candidate.lender and candidate.lender.driver
        if isinstance(lender, LlamaServerDriver) and candidate.source:
            # A task, so that both slots are leased in one round trip, and both are saved at once.
            reservation.handed_over = lender.begin_hand_over(attempt, candidate.source)

    def begin_hand_over(self, attempt: Attempt, source: Holder) -> asyncio.Task[Holder | None]:
        assert source.slot is not None
        self.slots.reserved[source.slot] = attempt
        return asyncio.create_task(self._holding.hand_over(attempt, source.slot))

    async def ask(self, path: str, body: Json) -> Any:
        if path == "/apply-template":  # the guard relies on this being the prompt that is sent
            body = body | self._tool_fields(body) | {"stream": False}
        async with mistakes.told_apart(self.backend.post, path, body):
            return await super().ask(path, body)

    @asynccontextmanager
    async def hold(self, attempt: Attempt) -> AsyncIterator[None]:
        call = attempt.ticket.call
        if call.path == CHAT:
            attempt.reservation.fields |= self._tool_fields(call.body)
        sent = call.body | attempt.reservation.fields
        try:
            async with (
                mistakes.told_apart(self.backend.post, call.path, sent),
                self._holding.surround(attempt),
            ):
                yield
        except RequestError:
            if self.backend.profile.is_routed:  # which refuses a model that it has just unloaded
                await self.server.watch.confirm_boot()
            raise

    async def answer(self, attempt: Attempt) -> Any:
        if attempt.ticket.call.path == EMBEDDINGS:
            return await embeddings.embed(attempt)
        return await Generation(self.server, attempt).answer()

    @asynccontextmanager
    async def stream(self, attempt: Attempt) -> AsyncIterator[Arrivals]:
        async with Generation(self.server, attempt).stream() as arrivals:
            yield arrivals

    def unreserve(self, attempt: Attempt) -> None:
        if attempt.reservation.slot is not None:
            del self.slots.reserved[attempt.reservation.slot]
            self.slots.last_used[attempt.reservation.slot] = attempt.started

    @property
    def _names_slots(self) -> bool:
        return self.server.uses_files or self.server.is_guarded

    def _tool_fields(self, body: Json) -> Json:
        if self.server.raw_calls and self.server.raw_calls.applies_to(body):
            return AS_TEXT
        named = NamedTool.of(body, follows_schemas=self.server.follows_schemas)
        return named.fields if named else {}

    def _computes_like(self, other: Backend) -> bool:
        driver, identity = other.driver, self.server.process.kv_identity
        return (
            isinstance(driver, LlamaServerDriver) and driver.server.process.kv_identity == identity
        )
