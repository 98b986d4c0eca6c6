"""Puts a model on its device."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.llama import library
from engine.llama.context import Context
from engine.llama.model import Model
from engine.protocol import machine
from engine.protocol.settings import WorkerSettings
from engine.worker import sizing


@dataclass(frozen=True)
class Loaded:
    settings: WorkerSettings
    """With the threads and the offloaded layers that it really has."""
    model: Model
    device: str
    gpu_memory: Callable[[], int] | None
    """The bytes still free for this worker, if it runs on a GPU."""

    def context(self, *, cells: int, sequences: int, batch: int) -> Context:
        return Context(self.model, self.settings, cells=cells, sequences=sequences, batch=batch)


def load(settings: WorkerSettings) -> Loaded:
    """A lone worker spreads over all the GPUs. Several take one each, in turn."""
    cores = max(1, machine.usable_cores() // (settings.workers * settings.models))
    gpus = library.gpus() if settings.gpu_layers else []
    if not gpus:
        real = settings.model_copy(update={"threads": settings.threads or cores, "gpu_layers": 0})
        return Loaded(real, Model(real.model, real), f"CPU, {real.threads} threads", None)
    own = gpus if settings.workers == 1 else [gpus[settings.number % len(gpus)]]
    neighbours = -(-settings.workers // len(gpus))
    model = Model(settings.model, settings, gpu=own[0].index if len(own) == 1 else None)
    # If the CPU only looks up embeddings, a team of threads would wait for its slowest member.
    threads = settings.threads or (cores if sizing.is_split(settings, model) else 1)

    def free_memory() -> int:
        now = library.gpus()
        weights = int(model.weight_bytes * sizing.offloaded_share(settings, model))
        whole = sum(gpu.total_bytes for gpu in own) // neighbours
        share = (whole - weights - settings.other_weight_bytes) // settings.models
        return min(share, sum(now[gpu.index].free_bytes for gpu in own))

    real = settings.model_copy(update={"threads": threads})
    return Loaded(real, model, " + ".join(gpu.name for gpu in own), free_memory)
