"""Keeps scopes apart on a llama-server, which has no scopes of its own.

A request may reuse a slot only if the slot's last request was of the same scope, and it keeps more
than half of that slot. With less, llama-server would search its RAM cache, where every scope's
prompts lie. Any other request gets a slot that has been wiped, and `cache_prompt: false`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from engine.cache.blocks import link, root_hash
from engine.errors import RequestError
from engine.tokens import NO_TOKENS, Tokens
from gateway import calls
from gateway.backends import probes
from gateway.backends.placement import Placement
from gateway.calls import Call
from gateway.conversation import has_media
from gateway.routing.keepers.pinned import PinnedKeeper, Tenancy


class GuardKeeper(PinnedKeeper):
    @asynccontextmanager
    async def use(self, placement: Placement, tenancy: Tenancy) -> AsyncIterator[None]:
        call, scope = placement.ticket.call, placement.ticket.user.scope
        _refuse_other_slots(call)
        tokens = await self._exact_tokens(call, scope)
        note, tenancy.note = tenancy.note, ""
        length = note.partition(" ")[0]
        is_own = length.isdigit() and note == _note(scope, tokens, int(length))
        # Embeddings go to whichever slot the server likes, so its notes cannot be believed.
        if not (is_own and tenancy.is_certain) or self.backend.abilities.embeds:
            await probes.occupy(self.backend, tenancy.slot)
            placement.fields["cache_prompt"] = False
        self.slots.index.hold(self.holder(tenancy.slot), placement.fingerprint.blocks)
        yield
        usage = placement.usage
        over_half = (usage.prompt + usage.generated) // 2 + 1
        if over_half <= len(tokens) == usage.prompt:
            tenancy.note = _note(scope, tokens, over_half)

    async def _exact_tokens(self, call: Call, scope: str) -> Tokens:
        is_plain = not (call.path == calls.CHAT and has_media(call.body["messages"]))
        if self.backend.tokenizer and is_plain and not call.body.get("lora"):
            with suppress(RequestError):
                return await self.backend.tokenizer.tokens(call.body, scope)
        return NO_TOKENS


def _note(scope: str, tokens: Tokens, length: int) -> str:
    return f"{length} {link(root_hash('', scope), tokens[:length].tobytes()).hex()}"


def _refuse_other_slots(call: Call) -> None:
    """Several completions at once would spill into slots that belong to other scopes."""
    prompt = call.body.get("prompt") if call.path != calls.CHAT else None
    is_batch = isinstance(prompt, list) and len(prompt) > 1 and int not in map(type, prompt)
    several = [field for field in ("n", "n_cmpl") if call.body.get(field) not in (None, 1)]
    if is_batch or several:
        param = several[0] if several else "prompt"
        message = f"{param}: a server that teams share gives one completion for each request"
        raise RequestError(message, param=param)
