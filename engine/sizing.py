"""Fits the pool, the context and the slots to the model and to the memory that is free."""

from dataclasses import dataclass

from engine.errors import StartupError
from engine.llama.context import Context, Run
from engine.llama.model import Model
from engine.settings import WorkerSettings
from engine.tokens import as_tokens

GIB = 2**30
PLAIN_SLOTS = 64
STATEFUL_SLOTS = (4, 32)
# On a CPU the RAM tier is the same memory and restores in milliseconds, so the pool stays modest.
CPU_POOL_TOKENS = 32_768
GPU_POOL_TOKENS = 262_144
CPU_POOL_SHARE = 0.4
SMALLEST_CONTEXT = 256


@dataclass(frozen=True)
class Footprint:
    cell_bytes: int
    """Of one token in the full-attention layers."""
    state_bytes: int
    """Of one sequence in the window and recurrent layers. Zero for a plain model."""


@dataclass(frozen=True)
class Sizes:
    context: int
    pool: int
    slots: int
    batch: int


def measure(model: Model, threads: int) -> Footprint:
    """Ask llama.cpp instead of reasoning from the architecture. This also warms the model up."""
    probe = Context(model, cells=256, sequences=1, batch=8, threads=threads)
    blocks, states = [], [len(probe.export_state(0))]
    for position in range(2):
        probe.decode([Run(0, position, as_tokens([0]), 1)])
        blocks.append(len(probe.export_block(0, 0, position + 1)))
        states.append(len(probe.export_state(0)))
    probe.close()
    empty, one, two = states
    return Footprint(blocks[1] - blocks[0], one - empty + (two - one) * model.window)


def batch_tokens(on_gpu: bool) -> int:
    return 2048 if on_gpu else 512


def fit(
    settings: WorkerSettings, model: Model, footprint: Footprint, gpu_memory: int | None
) -> Sizes:
    on_gpu = gpu_memory is not None
    batch = batch_tokens(on_gpu)
    if gpu_memory is not None:
        # Logits and activations for a whole batch, and then some for the driver's own use.
        free = gpu_memory - 4 * batch * (model.vocabulary.size + 32 * model.width) - GIB // 2
        memory = int(0.9 * free)
    else:
        free = settings.spare_memory
        memory = int(CPU_POOL_SHARE * free)

    slots = settings.slots or PLAIN_SLOTS
    if footprint.state_bytes and not settings.slots:
        fewest, most = STATEFUL_SLOTS
        slots = max(fewest, min(most, memory // 4 // footprint.state_bytes))
    states = (slots + 1) * footprint.state_bytes
    cell = max(1, footprint.cell_bytes)
    affordable = max(SMALLEST_CONTEXT, (memory - states) // cell)

    context = settings.ctx or min(model.trained_context, settings.kv_tokens or affordable)
    useful = max(2 * context, GPU_POOL_TOKENS if on_gpu else CPU_POOL_TOKENS)
    pool = settings.kv_tokens or max(context, min(affordable, useful))
    if context > pool:
        raise StartupError(f"--ctx {context} does not fit in a pool of --kv-tokens {pool}.")
    if (settings.ctx or settings.kv_tokens) and not on_gpu and pool * cell + states > free:
        raise StartupError(
            f"A pool of {pool} tokens needs {(pool * cell + states) / GIB:.1f} GiB, and "
            f"{max(0, free) / GIB:.1f} GiB is free. Lower --ctx or --kv-tokens."
        )
    return Sizes(context, pool, slots, batch)
