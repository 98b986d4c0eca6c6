"""Loads a model as the plan for this machine says."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.llama import library, memory
from engine.llama.context import Context, Cores
from engine.llama.model import Model
from engine.protocol import machine
from engine.protocol.errors import StartupError
from engine.protocol.machine import Machine
from engine.protocol.settings import WorkerSettings
from engine.protocol.survey import Memory
from engine.worker import placement


@dataclass(frozen=True)
class Loaded:
    settings: WorkerSettings
    """With the devices, the layers, the threads and the spare RAM that it really has."""
    model: Model
    device: str
    gpu_memory: Callable[[], int] | None
    """The bytes still free for this worker, if it runs on a GPU."""
    weights: Memory
    """Of all the model's workers together."""
    cores: Cores | None
    """None if its threads were given, or its GPUs do all the work."""

    @property
    def trained_context(self) -> int:
        """As far as the settings stretch it."""
        settings, trained = self.settings, self.model.trained_context
        if not settings.rope_freq_scale or settings.rope_scaling == "none":
            return trained
        original = int(self.model.architecture_value("rope.scaling.original_context_length") or 0)
        return round((settings.yarn_orig_ctx or original or trained) / settings.rope_freq_scale)

    def context(self, *, cells: int, sequences: int, batch: int) -> Context:
        return Context(self.model, self.settings, cells=cells, sequences=sequences, batch=batch)


def load(settings: WorkerSettings, host: Machine | None = None) -> Loaded:
    if conflict := settings.conflict():
        raise StartupError(conflict)
    if settings.numa:
        library.use_numa(settings.numa)
    # Asking a GPU for its memory takes some of it.
    wants_gpus = settings.device != ("none",) and (settings.gpu_layers or settings.device)
    host = host or machine.with_gpus(library.gpus() if wants_gpus else [])
    placed = placement.placed(settings, host)
    is_on_one = placed.gpu_layers and len(placed.device) == 1
    model = Model(settings.model, placed, gpu=0 if is_on_one else None)
    _check_cache_types(settings, model)
    is_stretched = (settings.ctx or 0) > model.trained_context and not model.is_embedding
    if is_stretched and model.has_tensor("position_embd.weight"):
        raise StartupError(
            f"--ctx {settings.ctx}: this model knows only {model.trained_context} positions."
        )
    plan = placement.plan(settings, host, memory.weights(model))
    template = settings.chat_template or settings.template_text
    own = plan.settings.model_copy(update={"chat_template": template})
    is_flexible = plan.uses_cores and not (settings.threads or settings.threads_batch)
    cores = Cores(own.threads or 1) if is_flexible else None
    if (planned := plan.gpu_memory) is None:
        return Loaded(own, model, plan.device, None, plan.weights, cores)

    def free_memory() -> int:
        """By now the first batch has taken what the driver needs, and others may have started."""
        now = (library.describe(library.device(name)) for name in own.device)
        return planned if own.no_alloc else min(planned, sum(gpu.free_bytes for gpu in now))

    return Loaded(own, model, plan.device, free_memory, plan.weights, cores)


def _check_cache_types(settings: WorkerSettings, model: Model) -> None:
    """llama.cpp checks this only with flash attention, and without it aborts."""

    def number(key: str) -> int:
        text = model.architecture_value(key) or ""
        return int(text) if text.isdecimal() else 0

    heads = number("attention.head_count")
    for half, name in (("key", settings.cache_type_k), ("value", settings.cache_type_v)):
        size = number(f"attention.{half}_length") or (heads and number("embedding_length") // heads)
        if size % (block := library.tensor_type(name).block):
            raise StartupError(
                f"--cache-type-{half[0]} {name} keeps blocks of {block} values, which do not "
                f"divide this model's heads of {size}. Use f16."
            )
