"""Goes through a worker's start without its weights, to say what it needs or why it would fail."""

from dataclasses import replace

from engine.chat.renderer import Renderer
from engine.llama import library, memory
from engine.llama.adapters import LoraAdapter
from engine.llama.model import Pooling
from engine.protocol import machine
from engine.protocol.errors import StartupError
from engine.protocol.machine import size_in_words
from engine.protocol.settings import WorkerSettings
from engine.protocol.survey import Memory, Survey
from engine.worker import placement, sizing
from engine.worker.footprint import Footprint
from engine.worker.loading import Loaded, load

PADDING = 256  # llama.cpp rounds a cache's cells up to a multiple of this
MORE_SEQUENCES = 16
CELL_HEADER_BYTES = 16  # a worker measures saved cells, which have their position and sequence


def survey(settings: WorkerSettings) -> Survey:
    # What holds a GPU's memory now may be a model that would make room for this one.
    host = machine.with_gpus([replace(gpu, free_bytes=gpu.total_bytes) for gpu in library.gpus()])
    loaded = load(settings.model_copy(update={"no_alloc": True}), host)
    model, weights = loaded.model, loaded.weights
    for adapter in settings.lora:
        LoraAdapter(model, adapter.path)
    in_ram, on_gpu = f"{size_in_words(weights.ram)} in RAM", f"{size_in_words(weights.gpu)} on GPUs"
    plan = f"on {loaded.device}. Weights: {f'{on_gpu} and ' * bool(weights.gpu)}{in_ram}."
    if model.is_embedding:
        memory.cache_bytes(model, loaded.settings, cells=PADDING, sequences=1)
        cache, task = Memory(), "rerank" if model.pooling == Pooling.RANK else "embedding"
    else:
        (cache, words), task = _plan_cache(loaded), "completion"
        plan += f" {words}"
    model.close()
    least = Memory(
        ram=weights.ram + settings.workers * cache.ram,
        gpu=weights.gpu + settings.workers * cache.gpu,
    )
    return Survey(
        least=least,
        weights=weights,
        task=task,
        shares_cores=loaded.cores is not None,
        gpu_memory=placement.card_memory(host),
        plan=plan,
    )


def estimate(loaded: Loaded) -> Footprint:
    """What `footprint.measure` would find, from the sizes of contexts that are never allocated."""
    # So many cells that the window layers' cache does not grow with them.
    cells = PADDING * (2 + loaded.model.window * (1 + MORE_SEQUENCES) // PADDING)
    base, longer, wider = (
        memory.cache_bytes(loaded.model, loaded.settings, cells=size, sequences=count)
        for size, count in ((cells, 1), (2 * cells, 1), (cells, 1 + MORE_SEQUENCES))
    )
    if not base:
        raise StartupError(
            f"{loaded.settings.name} cannot chat: it keeps no memory of earlier tokens. It may be "
            "a diffusion model, or an encoder."
        )
    cell, state = (longer - base) // cells, (wider - base) // MORE_SEQUENCES
    return Footprint(
        cell + CELL_HEADER_BYTES, state and state + CELL_HEADER_BYTES * loaded.model.window
    )


def _plan_cache(loaded: Loaded) -> tuple[Memory, str]:
    settings, footprint = loaded.settings, estimate(loaded)
    gpu_memory = loaded.gpu_memory() if loaded.gpu_memory else None
    sizes = sizing.fit(settings, loaded.model, footprint, gpu_memory)
    size = sizes.pool * footprint.cell_bytes + sizes.slots * footprint.state_bytes
    types = "/".join(dict.fromkeys([settings.cache_type_k, settings.cache_type_v]))
    words = (
        f"Conversations of up to {sizes.context:,} tokens, {sizes.slots} at once, in a pool of "
        f"{sizes.pool:,} tokens ({size_in_words(size)}, {types}). "
        f"{_try_template(loaded, sizes.context)}"
    )
    return sizing.least_memory(settings, loaded.model, footprint, gpu_memory), words


def _try_template(loaded: Loaded, context: int) -> str:
    if not (source := loaded.settings.chat_template or loaded.model.chat_template):
        return "It has no chat template, so it cannot chat without --chat-template-file."
    return Renderer(source, loaded.model.vocabulary, context).chat.template.findings()
