"""One chat or completion on a llama-server."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import orjson
from aiohttp import ClientResponse

from engine.protocol.errors import Json
from engine.protocol.options import GenerationOptions, sampler_names
from engine.protocol.web import Tally
from gateway.backends import client
from gateway.backends.attempt import Attempt
from gateway.backends.llama_server.abandoned import hang_up
from gateway.backends.llama_server.answers import logprobs
from gateway.backends.llama_server.answers.named_tool import JsonToCall, NamedTool, ends_in_prefill
from gateway.backends.llama_server.answers.parsing import Parsing
from gateway.backends.llama_server.answers.raw_calls import RawCalls
from gateway.backends.llama_server.answers.stopping import Stopping
from gateway.backends.llama_server.answers.streams import EditedStream, WholeReply
from gateway.backends.llama_server.server import Server
from gateway.request import calls
from gateway.request.budget import hold_reply

# The server checks the others, and takes some values that the engine refuses.
OPTIONS = ("stop", "n", "n_cmpl", "logprobs", "top_logprobs", "n_probs", "timings_per_token")
MAKE_A_GRAMMAR = ("grammar", "json_schema", "response_format", "tools")
COUNTED_STREAM = {
    "stream": True,
    "stream_options": {"include_usage": True},
    "timings_per_token": True,
}


class Generation:
    def __init__(self, server: Server, attempt: Attempt) -> None:
        self._server = server
        self._attempt = attempt
        call = attempt.ticket.call
        self._is_chat = call.path == calls.CHAT
        self._fields = _sampler_fields(call.body)
        if call.body.get("ignore_eos") and any(map(call.body.get, MAKE_A_GRAMMAR)):
            self._fields["ignore_eos"] = False  # older builds abort once only that token is left
        self._edited: EditedStream | None = None
        self._raw_calls: RawCalls | None = None
        self._options = options = GenerationOptions.read(
            {key: call.body.get(key) for key in OPTIONS if call.path in (calls.CHAT, calls.TEXT)}
        )
        if options.model_fields_set & {"logprobs", "top_logprobs"}:
            self._fields |= logprobs.request_fields(options.alternatives)
        if self._is_chat:
            self._plan_edits(call.body, is_stream=call.is_stream)

    async def answer(self) -> Any:
        if self._edited:
            whole = WholeReply()
            async with self.stream() as arrivals:
                async for chunks in arrivals:
                    with client.as_expected():
                        for chunk in chunks:
                            if any(choice.get("logprobs") for choice in chunk["choices"]):
                                hold_reply(Tally.of(orjson.dumps(chunk)).memory)
                            whole.add(chunk)
            with client.as_expected():
                return whole.body()
        async with self._attempt.backend.driver.send(self._attempt, fields=self._fields) as reply:
            answer = await client.read_json(reply, keeps_bulk=self._is_chat)
        with client.as_expected():
            self._edit_logprobs(answer)
        return answer

    @asynccontextmanager
    async def stream(self) -> AsyncIterator[client.Arrivals]:
        attempt, parsing = self._attempt, None
        if self._raw_calls:
            sending, parsing = await self._raw_calls.prepare(attempt, self._fields)
        else:
            sending = attempt.backend.driver.send(attempt, fields=self._fields)
        async with sending as reply:
            await client.expect_stream(reply)
            yield self._arrivals(reply, parsing)

    def _plan_edits(self, body: Json, *, is_stream: bool) -> None:
        options = self._options
        edits: list[Callable[[Json], None]] = []
        if self._server.raw_calls and self._server.raw_calls.applies_to(body):
            self._raw_calls = self._server.raw_calls
        else:
            named = NamedTool.of(body, follows_schemas=self._server.follows_schemas)
            if named and named.is_written_as_json:
                edits.append(JsonToCall(named.name).edit)
        if any(options.stop):
            edits.append(Stopping(options.stop, options.n).edit)
            self._fields["stop"] = []
        # A whole reply repeats the prefill as the server has parsed it. A stream leaves it out.
        if edits or self._raw_calls or (ends_in_prefill(body) and not is_stream):
            self._fields |= COUNTED_STREAM | {"n_cmpl": options.n}
            self._edited = EditedStream(edits, options.n, keeps_timings=options.timings_per_token)

    async def _arrivals(self, reply: ClientResponse, parsing: Parsing | None) -> client.Arrivals:
        edited = self._edited
        async for chunks in client.read_events(reply):
            with client.as_expected():
                if parsing:
                    chunks = await parsing.parsed(chunks)
                for chunk in chunks:
                    self._edit_logprobs(chunk)
                if edited:
                    chunks = [new for chunk in chunks for new in edited.chunks(chunk)]
            if chunks:
                yield chunks
            if edited and edited.is_complete and edited.was_stopped:
                self._attempt.outcome.usage.has_run_on = True
                await hang_up(self._server, reply, self._attempt.reservation.slot)
                return

    def _edit_logprobs(self, result: Json) -> None:
        if (alternatives := self._options.alternatives) is not None:
            keeps_silent = not self._is_chat and any(self._options.stop)
            for choice in result["choices"]:
                logprobs.edit(choice, alternatives, keeps_silent=keeps_silent)


def _sampler_fields(body: Json) -> Json:
    """Each build knows its own few spellings, and leaves out a sampler that it does not know."""
    if isinstance(samplers := body.get("samplers"), str | list):
        with suppress(ValueError):
            return {"samplers": sampler_names(samplers)}
    return {}
