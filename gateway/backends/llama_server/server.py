"""One llama-server, as the parts of its driver share it."""

from gateway.backends.backend import Backend
from gateway.backends.driver import Surroundings
from gateway.backends.llama_server.answers.raw_calls import RawCalls
from gateway.backends.llama_server.api import Api
from gateway.backends.llama_server.payoff import Payoff
from gateway.backends.llama_server.process import Process, ProcessWatch
from gateway.backends.llama_server.tenants import Tenants
from gateway.request.calls import Call


class Server:
    def __init__(self, backend: Backend, surroundings: Surroundings) -> None:
        self.backend = backend
        self.name = backend.lasting_name
        self.index, self.ledger = surroundings.state.index, surroundings.state.ledger
        self.is_visited = surroundings.state.is_visiting
        """By `doctor`, while a gateway whose leases we cannot see may be serving."""
        self.api = Api(backend)
        self.watch = ProcessWatch(self.api)
        self.tenants = Tenants(backend, surroundings, self.watch)
        self.restoring = Payoff(trust=0.75)
        """Some builds report a restore, and then reuse none of it."""
        self.rewinding = Payoff(trust=0.5)
        """Window and hybrid models can only go on from the very end of what a slot holds."""
        self.follows_schemas = False
        """Whether it holds an answer to a schema, and leaves the prompt as it was."""
        self.raw_calls: RawCalls | None = None
        """If its own parser cannot be trusted with this template's tool calls."""

    @property
    def process(self) -> Process:
        return self.watch.process

    @property
    def may_use_files(self) -> bool:
        return self.api.has_slot_actions and self.backend.slot_file_budget > 0

    @property
    def is_steerable(self) -> bool:
        return self.may_use_files and bool(self.process.keeps_slots)

    @property
    def uses_files(self) -> bool:
        return self.is_steerable and self.restoring.pays

    @property
    def is_guarded(self) -> bool:
        """A build that keeps adapters apart by itself does not do so in its slot files."""
        is_careless = self.is_steerable or not self.process.keeps_adapters_apart
        return self.tenants.has_many_scopes or (self.tenants.has_many_adapters and is_careless)

    def touches_slots(self, call: Call) -> bool:
        may_keep_texts = self.api.embeds and self.process.keeps_embedded_texts is not False
        return call.reuses_cache or may_keep_texts

    async def recorded_process(self) -> Process | None:
        return Process.parse(await self.ledger.read(f"{self.name}|process"))

    def record_process(self) -> None:
        self.ledger.write(f"{self.name}|process", self.process.model_dump_json())
