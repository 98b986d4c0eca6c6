"""Gets a call ready for routing: its model, the rewrites, and trimming if it is too long."""

from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Literal

from pydantic import StrictBool

from engine.protocol.errors import ContextOverflowError, Json, RequestError
from engine.protocol.options import Count, Fields
from engine.protocol.tokens import fit_prompt, kept_tokens
from gateway.auth.keys import User
from gateway.backends.attempt import Ticket
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.backends.registry import Registry
from gateway.config.settings import Settings
from gateway.request import calls, rewrites, trimming
from gateway.request.budget import aside, is_large
from gateway.request.calls import Call
from gateway.request.conversation import Outline, check_messages
from gateway.request.template_rules import SYSTEM_REPAIRS, TemplateRules

# Clients cannot choose a slot, shift KV, or read a server's debugging output.
FORBIDDEN_FIELDS = {"id_slot", "slot_id", "n_cache_reuse", "verbose"}
# Tokenizers go by these, so a stray one would have them describe a prompt that is never sent.
PROMPT_FIELDS = {calls.CHAT: "messages", calls.INFILL: "input_prefix"}


class GatewayOptions(Fields):
    """The fields that the gateway acts on. A backend checks all the others."""

    stream: StrictBool = False
    stream_options: Json = {}
    cache_prompt: StrictBool = True
    deterministic: StrictBool = False
    truncation: Literal["auto", "disabled"] | None = None
    n_keep: Count = 0


class Intake:
    def __init__(self, settings: Settings, registry: Registry) -> None:
        self._settings = settings
        self._registry = registry

    async def ticket(self, user: User, call: Call, only_at: Backend | None = None) -> Ticket:
        call, model, backends = await self.readable(user, call)
        if call.generates and call.body.get("truncation") == "auto":
            with suppress(BackendError):  # then the backend that takes it has the last word
                call = await self._fit(call, backends, user)
        call, outline = await aside(self._outlined, call, backends, user.scope)
        return Ticket(user, model, call, outline, only_at)

    def prepare(self, user: User, call: Call) -> tuple[Call, str, list[Backend]]:
        return self._with_backends(user, self._checked(call))

    async def readable(self, user: User, call: Call) -> tuple[Call, str, list[Backend]]:
        """Like `prepare`, and without the old media that the model cannot read."""
        call, model, backends = self._with_backends(user, await aside(self._checked, call))
        may_fit = call.modalities and self._settings.fit_history
        if may_fit and (unread := call.modalities & _rules_of(backends).unread_media):
            call = await aside(lambda: rewrites.leave_out_media(call, unread).surveyed())
            return self._with_backends(user, call)
        return call, model, backends

    def _checked(self, call: Call) -> Call:
        dropped = FORBIDDEN_FIELDS | {
            key for path, key in PROMPT_FIELDS.items() if path != call.path
        }
        body = {key: value for key, value in call.body.items() if key not in dropped}
        if call.generates:
            body |= self._generation_fields(call)
        call = replace(call, body=body)
        if call.path == calls.CHAT:
            check_messages(body)
            if self._settings.drop_billing_header:
                call = rewrites.drop_billing_header(call)
        return call.surveyed() if is_large() else call

    def _with_backends(self, user: User, call: Call) -> tuple[Call, str, list[Backend]]:
        model = self._registry.resolve_call(user, call)
        return call, model, self._registry.eligible(user, model, call)

    def _outlined(
        self, call: Call, backends: list[Backend], scope: str
    ) -> tuple[Call, Outline | None]:
        call = self.for_template(call, backends)
        outline = Outline.of(call.body, scope) if call.path == calls.CHAT else None
        return call.surveyed() if is_large() else call, outline

    def for_template(self, call: Call, backends: list[Backend]) -> Call:
        if call.path != calls.CHAT:
            return call
        rules = _rules_of(backends)
        if not self._settings.fit_history:
            rules = TemplateRules(
                rules.repairs & SYSTEM_REPAIRS, rules.repairs_with_tools & SYSTEM_REPAIRS
            )
        if not self._settings.rewrite_late_system:
            rules = replace(
                rules,
                repairs=rules.repairs - SYSTEM_REPAIRS,
                repairs_with_tools=rules.repairs_with_tools - SYSTEM_REPAIRS,
            )
        return rewrites.fit_to_template(call, rules)

    def _generation_fields(self, call: Call) -> Json:
        options = GatewayOptions.read(call.body)
        fields: Json = {"cache_prompt": options.cache_prompt}
        if options.stream and call.path in (calls.CHAT, calls.TEXT):
            fields["stream_options"] = options.stream_options | {"include_usage": True}
        if options.truncation is None and self._settings.overflow == "trim":
            fields["truncation"] = "auto"
        return fields

    async def _fit(self, call: Call, backends: list[Backend], user: User) -> Call:
        backend = min(backends, key=lambda one: (not one.is_up, one.profile.context))
        tokenizer, context = backend.driver.tokenizer, backend.profile.context
        if tokenizer is None:
            return call

        async def count(body: Json) -> int:
            try:
                rewritten = await aside(self.for_template, replace(call, body=body), backends)
                return len(await tokenizer.tokens(rewritten.body, user.scope))
            except ContextOverflowError as error:
                return error.prompt_tokens

        if call.path == calls.CHAT:
            return await trimming.trim(call, context, count)
        if backend.driver.trims_prompts:
            return call
        try:
            tokens = await tokenizer.tokens(call.body, user.scope)
        except RequestError:
            return call
        n_keep = GatewayOptions.read(call.body).n_keep
        bos = len(await tokenizer.tokens({"prompt": ""}, user.scope))
        fitted = fit_prompt(tokens, context, kept_tokens(tokens, n_keep, bos))
        if dropped := len(tokens) - len(fitted):
            return replace(
                call, body=call.body | {"prompt": fitted.tolist()}, dropped_tokens=dropped
            )
        return call


def _rules_of(backends: list[Backend]) -> TemplateRules:
    rules = [backend.driver.template_rules for backend in backends]
    return reduce(or_, rules or [TemplateRules()])
