"""Fits the pool, the context and the slots to the model and to the memory that is free."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import dataclass, replace

from engine.llama.model import Model
from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import StartupError
from engine.protocol.settings import MAX_BATCH, WorkerSettings
from engine.protocol.survey import Memory
from engine.worker.footprint import Footprint

GIB = 2**30
PLAIN_SLOTS = 64
# With 32 sequences or more, llama.cpp turns flash attention off if only some layers are on a GPU.
SPLIT_MODEL_SLOTS = 30
STATEFUL_SLOTS = (4, 32)
UNSHARED_SLOTS = 4  # fixed, since saved states fit no other number
# In RAM, the RAM tier is the same memory and restores in milliseconds, so the pool stays modest.
CPU_POOL_TOKENS = 32_768
GPU_POOL_TOKENS = 262_144
CPU_POOL_SHARE = 0.4
SMALLEST_CONTEXT = 2048
SMALLEST_BATCH = 512


@dataclass(frozen=True)
class Sizes:
    context: int
    pool: int
    cells: int
    slots: int
    batch: int


def batch_tokens(on_gpu: bool) -> int:
    return 2048 if on_gpu else 512


def fit(
    settings: WorkerSettings, model: Model, footprint: Footprint, gpu_memory: int | None
) -> Sizes:
    if footprint.shares_cells:
        return _fit_one_pool(settings, model, footprint, gpu_memory)
    # Every sequence id gets all the cells that we ask for, so we ask for one context's worth.
    slots = settings.slots or UNSHARED_SLOTS
    wide = replace(footprint, cell_bytes=footprint.cell_bytes * (slots + 1))
    one_slot = settings.kv_tokens and min(settings.ctx or settings.kv_tokens, settings.kv_tokens)
    narrow = settings.model_copy(update={"slots": slots, "kv_tokens": one_slot})
    sizes = _fit_one_pool(narrow, model, wide, gpu_memory)
    return replace(sizes, pool=slots * sizes.context, cells=sizes.context + BLOCK_TOKENS)


def _fit_one_pool(
    settings: WorkerSettings, model: Model, footprint: Footprint, gpu_memory: int | None
) -> Sizes:
    on_gpu = gpu_memory is not None
    batch = _batch(settings, model, gpu_memory)
    free, memory = settings.spare_memory, int(CPU_POOL_SHARE * settings.spare_memory)
    limit = ""
    # Layers that stay on the CPU keep their KV there.
    if gpu_memory is not None and (share := offloaded_share(settings, model)):
        reserved = scratch_bytes(model, batch) + (0 if settings.gpu_shares_ram else GIB // 2)
        in_ram = 1 if settings.gpu_shares_ram else 1 - share
        whole, usable = gpu_memory / share, 0.9 * (gpu_memory - reserved) / share
        limit = " on the GPU" if whole * in_ram <= free else ""
        free = int(whole if limit else free / in_ram)
        memory = int(min(usable, memory / in_ram) if in_ram else usable)

    cell = max(1, footprint.cell_bytes)
    window = min(model.window, settings.ctx or model.trained_context)
    slots = settings.slots or PLAIN_SLOTS
    if footprint.state_bytes and not settings.slots:
        fewest, most = STATEFUL_SLOTS
        slots = max(fewest, min(most, memory // 4 // (footprint.state_bytes + window * cell)))
    if on_gpu and _is_split(settings, model) and not settings.slots:
        slots = min(slots, SPLIT_MODEL_SLOTS)
    batch = max(batch, slots + 1)  # a step has a token of every sequence
    states = (slots + 1) * footprint.state_bytes
    affordable = (memory - states) // cell
    if not (settings.ctx or settings.kv_tokens) and affordable < min(
        SMALLEST_CONTEXT, model.trained_context
    ):
        raise StartupError(
            "The model leaves too little memory for a cache. Use a smaller one, fewer --slots or "
            "--gpu-layers, or set --ctx to try anyway."
        )

    context = settings.ctx or min(model.trained_context, settings.kv_tokens or affordable)
    has_card = on_gpu and settings.kv_offload and not settings.gpu_shares_ram
    useful = max(2 * context, GPU_POOL_TOKENS if has_card else CPU_POOL_TOKENS)
    pool = settings.kv_tokens or max(context, min(affordable, useful))
    if context > pool:
        raise StartupError(f"--ctx {context} does not fit in a pool of --kv-tokens {pool}.")
    # Beside the pool: a block on its way in, or a batch's padding. And llama.cpp makes the window
    # cache no larger than the main one, though every slot needs a window of its own.
    cells = max(pool + BLOCK_TOKENS, (slots + 1) * min(window, context) + batch if window else 0)
    if (settings.ctx or settings.kv_tokens) and cells * cell + states > free:
        raise StartupError(
            f"A pool of {pool} tokens needs {(cells * cell + states) / GIB:.1f} GiB, and "
            f"{max(0, free) / GIB:.1f} GiB is free{limit}. Lower --ctx or --kv-tokens, or halve "
            "the cache with -ctk q8_0 -ctv q8_0."
        )
    return Sizes(context, pool, cells, slots, batch)


def least_memory(
    settings: WorkerSettings, model: Model, footprint: Footprint, gpu_memory: int | None
) -> Memory:
    """The least that one worker's cache can start with. It must fit in what is given."""

    def fits(ram: int, gpu: int | None) -> bool:
        with suppress(StartupError):
            return bool(
                fit(settings.model_copy(update={"spare_memory": ram}), model, footprint, gpu)
            )
        return False

    ram = bisect_left(range(settings.spare_memory), True, key=lambda ram: fits(ram, gpu_memory))
    if gpu_memory is None:
        return Memory(ram=ram)
    scratch = scratch_bytes(model, _batch(settings, model, 0))
    if settings.gpu_shares_ram:
        return Memory(ram=ram + scratch)
    gpu = bisect_left(range(gpu_memory), True, key=lambda gpu: fits(settings.spare_memory, gpu))
    is_pinned = settings.ctx or settings.kv_tokens  # `fit` then leaves the scratch to llama.cpp
    return Memory(ram=ram, gpu=gpu + scratch if is_pinned else max(gpu, scratch))


def context_bytes(footprint: Footprint, cells: int, slots: int) -> int:
    """Of the KV and the states. A context has one sequence more, for blocks on their way."""
    copies = 1 if footprint.shares_cells else slots + 1
    return cells * copies * footprint.cell_bytes + (slots + 1) * footprint.state_bytes


def scratch_bytes(model: Model, batch: int) -> int:
    """Logits and activations."""
    return int(batch * 4 * (model.vocabulary.size + 32 * model.width))


def _batch(settings: WorkerSettings, model: Model, gpu_memory: int | None) -> int:
    batch = batch_tokens(on_gpu=gpu_memory is not None)
    if gpu_memory is not None:  # on a small GPU, scratch must not crowd out the pool
        room = min(gpu_memory, settings.spare_memory) if settings.gpu_shares_ram else gpu_memory
        while batch > SMALLEST_BATCH and scratch_bytes(model, batch) > room // 4:
            batch //= 2
    asked = min(settings.ubatch_size or batch, settings.batch_size or MAX_BATCH)
    return max(BLOCK_TOKENS, asked)


def _is_split(settings: WorkerSettings, model: Model) -> bool:
    """The output counts as one more layer."""
    return 0 <= settings.gpu_layers <= model.layers or not settings.kv_offload


def offloaded_share(settings: WorkerSettings, model: Model) -> float:
    """Of the KV."""
    if not settings.kv_offload:
        return 0
    return 1 if settings.gpu_layers < 0 else min(1, settings.gpu_layers / model.layers)
