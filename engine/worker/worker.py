"""Loads a model and puts the engine together around it."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

from xxhash import xxh3_64_hexdigest

from engine.cache.pool import Pool
from engine.cache.prefixes import PrefixCache
from engine.cache.stores.disk import DiskTier
from engine.cache.stores.ram import RamTier
from engine.cache.tiers import Tiers
from engine.core import Lane, Totals
from engine.llama import library
from engine.llama.context import Context, LlamaError
from engine.llama.model import Model
from engine.protocol import machine
from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import Json
from engine.protocol.events import Publish
from engine.protocol.settings import WorkerSettings
from engine.scheduler.batching import Tuning
from engine.scheduler.deterministic import DeterministicLane
from engine.scheduler.job import Job
from engine.worker import sizing
from engine.worker.identity import identity
from engine.worker.loop import DecodeLoop


@dataclass(frozen=True)
class Loaded:
    """A model on its device."""

    settings: WorkerSettings
    model: Model
    threads: int
    device: str
    gpu_memory: Callable[[], int] | None
    """The bytes still free for this worker, if it runs on a GPU."""

    def context(self, *, cells: int, sequences: int, batch: int) -> Context:
        return Context(
            self.model, cells=cells, sequences=sequences, batch=batch, threads=self.threads
        )


def load(settings: WorkerSettings) -> Loaded:
    """A lone worker spreads over all the GPUs. Several take one each, in turn."""
    threads = settings.threads or max(
        1, machine.usable_cores() // (settings.workers * settings.models)
    )
    gpus = library.gpus() if settings.gpu_layers else []
    if not gpus:
        model = Model(settings.model, gpu_layers=settings.gpu_layers)
        return Loaded(settings, model, threads, f"CPU, {threads} threads", None)
    own = gpus if settings.workers == 1 else [gpus[settings.number % len(gpus)]]
    neighbours = -(-settings.workers // len(gpus))
    model = Model(
        settings.model, gpu_layers=settings.gpu_layers, gpu=own[0].index if len(own) == 1 else None
    )
    if not sizing.is_split(settings, model):
        # The CPU only looks up embeddings, and a team of threads would wait for its slowest member.
        threads = settings.threads or 1

    def free_memory() -> int:
        now = library.gpus()
        weights = int(model.weight_bytes * sizing.offloaded_share(settings, model))
        whole = sum(gpu.total_bytes for gpu in own) // neighbours
        share = (whole - weights - settings.other_weight_bytes) // settings.models
        return min(share, sum(now[gpu.index].free_bytes for gpu in own))

    return Loaded(settings, model, threads, " + ".join(gpu.name for gpu in own), free_memory)


class Worker:
    def __init__(self, loaded: Loaded, publish: Publish) -> None:
        settings, model = loaded.settings, loaded.model
        self.loaded = loaded
        self.footprint = sizing.measure(model, loaded.threads)
        gpu_memory = loaded.gpu_memory() if loaded.gpu_memory else None
        sizes, context = self._allocate(gpu_memory)
        self.sizes = sizes
        self.is_stateful = self.footprint.state_bytes > 0
        # Some models switch to other position frequencies in a context past their original one.
        original = int(model.architecture_value("rope.scaling.original_context_length") or 0)
        self._fewest_cells = original + 1 if sizes.cells > original else 0
        self.identity = identity(
            settings.model,
            settings.cache_dir,
            library.build(),
            settings.gpu_layers if loaded.gpu_memory else 0,
            self._fewest_cells,
        )

        disk = None
        if settings.cache_disk:
            disk = DiskTier(settings.cache_dir, settings.cache_disk, publish)
            disk.tidy()
        self.tiers = Tiers(RamTier(settings.cache_ram, publish), disk)
        self.totals = Totals()
        self._tuning = Tuning(
            sizes.context,
            sizes.batch,
            gpu_memory is not None,
            not model.is_recurrent,
            settings.draft,
        )
        pool = Pool(context, sizes.slots, sizes.pool)
        cache = PrefixCache(context, pool, self.tiers, publish, is_stateful=self.is_stateful)
        lane = Lane(context, cache, self._tuning, self.totals)
        self.loop = DecodeLoop(lane, self.tiers, self._open_deterministic)

    def _allocate(self, gpu_memory: int | None) -> tuple[sizing.Sizes, Context]:
        """Without flash attention, which llama.cpp may turn off, a pool needs far more scratch."""
        settings = self.loaded.settings
        while True:
            sizes = sizing.fit(settings, self.loaded.model, self.footprint, gpu_memory)
            try:
                return sizes, self.loaded.context(
                    cells=sizes.cells, sequences=sizes.slots, batch=sizes.batch
                )
            except LlamaError:
                if gpu_memory is None or settings.ctx or settings.kv_tokens:
                    raise
                gpu_memory //= 2

    def _open_deterministic(self, job: Job) -> DeterministicLane:
        needed = min(self.sizes.context, len(job.tokens) + job.max_tokens) + BLOCK_TOKENS
        cells = max(needed, self._fewest_cells)
        if (
            not self.loaded.gpu_memory
            and cells * self.footprint.cell_bytes > machine.available_memory()
        ):
            raise LlamaError("set a lower max_tokens")  # the kernel would kill us, not refuse
        context = self.loaded.context(cells=cells, sequences=1, batch=BLOCK_TOKENS)
        return DeterministicLane(
            context, self.tiers, self._tuning, self.totals, is_stateful=self.is_stateful
        )

    def describe(self) -> Json:
        """What the gateway needs to know beyond llama-server's `/props`."""
        disk = self.tiers.disk
        disk_name = disk and f"{socket.gethostname()}:{disk.folder.resolve()}"
        return {
            "identity": self.identity,
            "disk": disk_name and xxh3_64_hexdigest(disk_name.encode()),
            "kv_tokens": self.sizes.pool,
            "kv_bytes": self.sizes.pool * self.footprint.cell_bytes
            + self.sizes.slots * self.footprint.state_bytes,
        }

    def statistics(self) -> dict[str, float]:
        """Safe to call from any thread: it only reads numbers."""
        lane, ram, disk = self.loop.lane, self.tiers.ram, self.tiers.disk
        cell = self.footprint.cell_bytes
        return vars(self.totals) | {
            "pool_bytes": lane.cache.pool.used_cells * cell,
            "pool_budget": lane.cache.pool.capacity * cell,
            "pool_evictions": lane.cache.evictions,
            "ram_bytes": ram.used_bytes,
            "ram_budget": ram.budget,
            "ram_evictions": ram.evictions,
            "disk_bytes": disk.used_bytes if disk else 0,
            "disk_budget": disk.budget if disk else 0,
            "disk_evictions": disk.evictions if disk else 0,
            "pauses": lane.jobs.pauses,
            "seconds_busy": self.loop.seconds_busy,
            "seconds_computing": self.loop.seconds_computing,
        }
