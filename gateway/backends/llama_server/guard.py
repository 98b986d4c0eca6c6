"""Sees that a request reuses its own tenant's tokens alone, once a server has had several.

Every request then names a slot, which holds either nothing or what the same tenant left there.
`proofs.py` says why that is not always enough.
"""

from contextlib import suppress
from typing import Any

from engine.protocol.errors import Json, RequestError
from engine.protocol.tokens import NO_TOKENS, Tokens, as_tokens
from gateway.backends.attempt import Attempt
from gateway.backends.driver import PlaceAgainError
from gateway.backends.llama_server.contents import Contents
from gateway.backends.llama_server.proofs import Proof, is_reused_alone
from gateway.backends.llama_server.server import Server
from gateway.backends.llama_server.slots import SlotLease
from gateway.request import calls
from gateway.request.calls import Call
from gateway.request.usage import Usage

ANY_TOKEN = as_tokens([0])


class Guard:
    def __init__(self, server: Server, lease: SlotLease, attempt: Attempt) -> None:
        self.tenant = server.tenants.name_of(attempt.ticket)
        self.is_among_strays = server.is_guarded and not lease.is_private
        self._server = server
        self._lease = lease
        self._attempt = attempt

    @property
    def may_need_tokens(self) -> bool:
        return self._server.tenants.may_mix and self._server.process.ram_search != "never"

    @property
    def is_ours(self) -> bool:
        return self._lease.note is not None and self._lease.note.tenant == self.tenant

    def allows_reuse(self, prompt: Tokens) -> bool:
        ticket = self._attempt.ticket
        is_plain = ticket.call.may_reuse and not several_completions(ticket.call)
        is_provable = len(prompt) > 0 or not self.may_need_tokens
        return is_plain and is_provable and not self.is_among_strays

    def check_lease(self) -> None:
        """Before each step that relies on what the slot holds."""
        if self._server.is_guarded and not self._lease.is_private:
            raise PlaceAgainError

    async def check_note(self) -> None:
        """Count the slot's tokens, if something other than a guarded request may have used it."""
        server, note = self._server, self._lease.note
        if not (note and server.is_guarded):
            return
        if note.is_doubtful or (self.may_need_tokens and not server.process.keeps_slots):
            slots = await server.api.slots()
            tokens = await server.api.tokens_in(slots[self._lease.slot]) if slots else None
            is_contradicted = tokens != note.tokens if note.is_doubtful else tokens == 0
            note.is_doubtful = False
            if is_contradicted or (note.is_counted and tokens not in (None, note.tokens)):
                self._lease.note = None

    async def isolate(self, prompt: Tokens) -> int | None:
        """Cut the slot down, if need be, to what `prompt` may reuse. Returns what is then left."""
        if not self._server.is_guarded:
            return None
        await self.check_note()
        note, kept = self._lease.note, self.proven(prompt)
        if note and self.is_ours:
            search, held = self._server.process.ram_search, note.tokens if note.is_counted else None
            if search == "never" or (kept and is_reused_alone(search, kept, held, len(prompt))):
                self.check_lease()
                return None
        await (self.compute(prompt[:kept]) if kept else self._wipe(prompt))
        self.check_lease()
        return kept

    async def start_afresh(self, prompt: Tokens) -> None:
        if not self.is_among_strays:
            self.check_lease()
        await self._wipe(prompt)
        self._attempt.reservation.fields["cache_prompt"] = False

    async def take_over(self) -> None:
        """For a request that cannot name a slot, and so may land in this one."""
        if not self.is_ours:
            with suppress(RequestError):  # a model that cannot go on from a text has no KV
                await self._wipe(NO_TOKENS)
        self._lease.note = self.contents(is_counted=False)
        self._server.index.set_blocks(self._lease.holder, [])

    async def choose_adapters(self) -> None:
        """A restored slot counts as computed with the adapters of its last request."""
        if self._server.process.adapters and not self.is_ours:
            self.check_lease()
            await self._occupy(ANY_TOKEN)

    async def compute(self, prefix: Tokens) -> Contents:
        """Leave just this much of the request in the slot. What that costs is the request's."""
        self.check_lease()
        attempt, cost = self._attempt, Usage()
        cost.read(await self._run(prefix))
        attempt.reservation.primed += cost.computed
        attempt.backend.load.time_prefill(cost.computed, cost.prompt_seconds)
        self._lease.note = self.contents(tokens=len(prefix), proof=self.proof_of(prefix))
        return self._lease.note

    def proven(self, prompt: Tokens) -> int:
        """How many of the prompt's first tokens the slot is sure to hold."""
        note = self._lease.note
        return note.proof.shared_with(prompt, self.tenant) if note and note.proof else 0

    def proof_of(self, tokens: Tokens) -> Proof | None:
        return Proof.of(tokens, self.tenant) if len(tokens) and self.may_need_tokens else None

    def contents(self, **known: Any) -> Contents:
        process, is_doubtful = self._server.process.id, not self._server.is_guarded
        return Contents(process=process, tenant=self.tenant, is_doubtful=is_doubtful, **known)

    async def _wipe(self, prompt: Tokens) -> None:
        api = self._server.api
        self._lease.note = None
        if api.has_slot_actions:
            await api.act(self._lease.slot, "erase")
        else:
            await self._occupy(prompt[:1] if len(prompt) else ANY_TOKEN)
            self._attempt.reservation.fields["cache_prompt"] = False

    async def _occupy(self, token: Tokens) -> None:
        await self._run(token, cache_prompt=False)

    async def _run(self, tokens: Tokens, **fields: Any) -> Json:
        self._lease.note = None
        if adapters := self._attempt.ticket.call.adapters:
            fields["lora"] = adapters
        return await self._server.api.compute(self._lease.slot, tokens, **fields)


async def exact_tokens(attempt: Attempt) -> Tokens:
    """None can be had for images, or for a prompt that the server puts together itself."""
    call, tokenizer = attempt.ticket.call, attempt.backend.driver.tokenizer
    if tokenizer and not call.has_media and not several_completions(call):
        with suppress(RequestError):
            return await tokenizer.tokens(call.body, attempt.ticket.user.scope)
    return NO_TOKENS


def several_completions(call: Call) -> str | None:
    """The field that asks for them. They would spill into slots that belong to others."""
    prompt = call.body.get("prompt") if call.path != calls.CHAT else None
    is_batch = isinstance(prompt, list) and len(prompt) > 1 and int not in map(type, prompt)
    fields = (field for field in ("n", "n_cmpl") if call.body.get(field) not in (None, 1))
    return next(fields, "prompt" if is_batch else None)
