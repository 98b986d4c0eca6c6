"""Fits the pool, the context and the slots to the model and to the memory that is free."""

from dataclasses import dataclass

from engine.llama.model import Model
from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import StartupError
from engine.protocol.settings import WorkerSettings
from engine.worker.footprint import Footprint

GIB = 2**30
PLAIN_SLOTS = 64
# With 32 sequences or more, llama.cpp turns flash attention off if only some layers are on a GPU.
SPLIT_MODEL_SLOTS = 30
STATEFUL_SLOTS = (4, 32)
# On a CPU the RAM tier is the same memory and restores in milliseconds, so the pool stays modest.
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
    on_gpu = gpu_memory is not None
    batch = batch_tokens(on_gpu)
    free, memory = settings.spare_memory, int(CPU_POOL_SHARE * settings.spare_memory)
    if gpu_memory is not None:
        # Logits and activations, which on a small card must not crowd out the pool.
        per_token = 4 * (model.vocabulary.size + 32 * model.width)
        while batch > SMALLEST_BATCH and batch * per_token > gpu_memory // 4:
            batch //= 2
        # Layers that stay on the CPU keep their KV there.
        share = offloaded_share(settings, model)
        free = int(gpu_memory / share)
        on_card = int(0.9 * (gpu_memory - batch * per_token - GIB // 2) / share)
        memory = on_card if share == 1 else min(on_card, int(memory / (1 - share)))

    cell = max(1, footprint.cell_bytes)
    window = min(model.window, settings.ctx or model.trained_context)
    slots = settings.slots or PLAIN_SLOTS
    if footprint.state_bytes and not settings.slots:
        fewest, most = STATEFUL_SLOTS
        slots = max(fewest, min(most, memory // 4 // (footprint.state_bytes + window * cell)))
    if on_gpu and is_split(settings, model) and not settings.slots:
        slots = min(slots, SPLIT_MODEL_SLOTS)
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
    useful = max(2 * context, GPU_POOL_TOKENS if on_gpu else CPU_POOL_TOKENS)
    pool = settings.kv_tokens or max(context, min(affordable, useful))
    if context > pool:
        raise StartupError(f"--ctx {context} does not fit in a pool of --kv-tokens {pool}.")
    # Beside the pool: a block on its way in, or a batch's padding. And llama.cpp makes the window
    # cache no larger than the main one, though every slot needs a window of its own.
    cells = max(pool + BLOCK_TOKENS, (slots + 1) * min(window, context) + batch if window else 0)
    if (settings.ctx or settings.kv_tokens) and cells * cell + states > free:
        raise StartupError(
            f"A pool of {pool} tokens needs {(cells * cell + states) / GIB:.1f} GiB, and "
            f"{max(0, free) / GIB:.1f} GiB is free{' on the GPU' * on_gpu}. "
            "Lower --ctx or --kv-tokens."
        )
    return Sizes(context, pool, cells, slots, batch)


def is_split(settings: WorkerSettings, model: Model) -> bool:
    return 0 <= settings.gpu_layers <= model.layers  # the output counts as one more layer


def offloaded_share(settings: WorkerSettings, model: Model) -> float:
    return 1 if settings.gpu_layers < 0 else min(1, settings.gpu_layers / model.layers)
