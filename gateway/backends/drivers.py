"""Gives each backend the driver for its kind."""

from gateway.backends.backend import Backend
from gateway.backends.driver import Driver, Surroundings
from gateway.backends.generic.driver import GenericDriver
from gateway.backends.llama_server.driver import LlamaServerDriver
from gateway.backends.llama_server.slot_files import Outgrown
from gateway.backends.llama_server.supervised import SupervisedDriver
from gateway.backends.worker.driver import WorkerDriver


class UnloadedDriver(Driver):
    """A model that is only listed. Loading it makes a new backend."""

    is_loaded = False

    def summary(self) -> str:
        return "not loaded. It is examined when a request loads it"


class Drivers:
    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._outgrown = Outgrown()

    def make(self, backend: Backend) -> Driver:
        match backend.profile.kind:
            case "worker":
                return WorkerDriver(backend, self._surroundings)
            case "llama-server":
                kind = SupervisedDriver if backend.is_supervised else LlamaServerDriver
                return kind(backend, self._surroundings, self._outgrown)
            case "unloaded":
                return UnloadedDriver(backend, self._surroundings)
            case "other":
                return GenericDriver(backend, self._surroundings)
