"""Puts the engine together around a loaded model."""

from engine.cache.mover import KvMover
from engine.cache.pool import Pool
from engine.cache.prefixes import PrefixCache
from engine.cache.snapshot_mover import SnapshotMover
from engine.cache.snapshots import SnapshotCache
from engine.cache.stores.disk import DiskStore
from engine.cache.stores.ram import RamStore
from engine.cache.stores.store import BlockStore
from engine.cache.tiers import Tiers
from engine.core import EngineCore
from engine.llama import library
from engine.llama.context import Context, LlamaError
from engine.protocol import machine
from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import Json
from engine.protocol.events import Publish
from engine.protocol.settings import WorkerSettings
from engine.scheduler.batching import Limits
from engine.scheduler.deterministic import DeterministicScheduler
from engine.scheduler.job import Job
from engine.scheduler.scheduler import Scheduler, Totals
from engine.speculation.proposer import Proposer
from engine.worker import sizing
from engine.worker.adapters import LoadedAdapters
from engine.worker.footprint import measure
from engine.worker.identity import identity
from engine.worker.loading import Loaded
from engine.worker.loop import DecodeLoop


class Worker:
    def __init__(self, loaded: Loaded, publish: Publish) -> None:
        settings, model = loaded.settings, loaded.model
        self.loaded = loaded
        self.adapters = LoadedAdapters(model, settings)
        self.footprint = measure(model, settings)
        gpu_memory = loaded.gpu_memory() if loaded.gpu_memory else None
        self._gpu_memory, self._fewest_cells = gpu_memory, 0
        sizes, context = self._allocate(gpu_memory)
        self.sizes, context.cores = sizes, loaded.cores
        self.is_stateful = self.footprint.state_bytes > 0
        # Some models switch to other position frequencies in a context past their original one.
        original = int(model.architecture_value("rope.scaling.original_context_length") or 0)
        self._fewest_cells = original + 1 if sizes.cells > original else 0
        self.identity = identity(
            settings.model,
            settings.cache_dir,
            library.build(),
            *settings.kv_values(),
            self._fewest_cells,
            *([] if self.footprint.shares_cells else [sizes.slots]),
        )

        self.tiers = Tiers(_open_stores(settings, publish))
        self.totals = Totals()
        self._limits = Limits(sizes.context, sizes.batch, on_gpu=gpu_memory is not None)
        self.pool = Pool(sizes.slots, sizes.pool)
        self._cache = self._open_cache(self.pool, publish)
        can_draft = settings.draft and not model.is_recurrent  # which cannot take a guess back
        proposer = Proposer(on_gpu=self._limits.on_gpu) if can_draft else None
        scheduler = Scheduler(self._cache, self._limits, self.totals, proposer)
        self.loop = DecodeLoop(self.core(scheduler, context), self.tiers, self._open_deterministic)

    def context(self, *, cells: int, sequences: int, batch: int) -> Context:
        """One that computes what the pool's does."""
        cells = max(cells, self._fewest_cells)
        context = self.loaded.context(cells=cells, sequences=sequences, batch=batch)
        context.asks_for_every_row = not self.footprint.picks_rows
        return context

    def core(self, scheduler: Scheduler, context: Context) -> EngineCore:
        mover = (
            KvMover(context, self.tiers)
            if self.footprint.has_blocks
            else SnapshotMover(context, self.tiers, shares_cells=self.footprint.shares_cells)
        )
        return EngineCore(scheduler, context, mover, self.adapters.weights)

    def _open_cache(self, pool: Pool, publish: Publish) -> PrefixCache:
        kind = PrefixCache if self.footprint.has_blocks else SnapshotCache
        return kind(pool, self.tiers, publish, is_stateful=self.is_stateful)

    def _allocate(self, gpu_memory: int | None) -> tuple[sizing.Sizes, Context]:
        """Without flash attention, which llama.cpp may turn off, a pool needs far more scratch."""
        settings = self.loaded.settings
        while True:
            sizes = sizing.fit(settings, self.loaded.model, self.footprint, gpu_memory)
            try:
                return sizes, self.context(
                    cells=sizes.cells, sequences=sizes.slots, batch=sizes.batch
                )
            except LlamaError:
                if gpu_memory is None or settings.ctx or settings.kv_tokens:
                    raise
                gpu_memory //= 2

    def _open_deterministic(self, job: Job) -> EngineCore:
        needed = min(self.sizes.context, len(job.tokens) + job.max_tokens) + BLOCK_TOKENS
        cells = max(needed, self._fewest_cells)
        borrowed = self._charge(sizing.context_bytes(self.footprint, cells, slots=1))
        self._borrow_ram(borrowed)
        try:
            context = self.context(cells=cells, sequences=1, batch=BLOCK_TOKENS)
        except LlamaError:
            self._borrow_ram(0)
            raise
        context.on_close = lambda: self._borrow_ram(0)
        pool = Pool(slots=1, capacity=self.sizes.context)
        cache = self._open_cache(pool, lambda _: None)
        cache.keeps_slots = False
        return self.core(DeterministicScheduler(cache, self._limits, self.totals), context)

    def _charge(self, size: int) -> int:
        """A context must fit in what the pool leaves. Returns what the RAM tier must give up."""
        settings, model = self.loaded.settings, self.loaded.model
        total = size + sizing.context_bytes(self.footprint, self.sizes.cells, self.sizes.slots)
        on_gpu = 0.0 if self._gpu_memory is None else sizing.offloaded_share(settings, model)
        in_ram = 1 if settings.gpu_shares_ram else 1 - on_gpu
        left = settings.spare_memory - int(total * in_ram)
        is_over_budget = left < 0 or total * on_gpu > (self._gpu_memory or 0)
        # Other programs may have taken ours, and the kernel would kill us rather than refuse.
        if is_over_budget or size * in_ram > machine.available_memory():
            raise LlamaError("set a lower max_tokens")
        return min(int(size * in_ram), max(0, settings.cache_ram - left))

    def _borrow_ram(self, size: int) -> None:
        if self.tiers.ram:
            self.tiers.ram.lend(size)

    def describe(self) -> Json:
        """What the gateway needs to know beyond llama-server's `/props`."""
        return {store.name: store.shared_as for store in self.tiers.stores if store.shared_as} | {
            "identity": self.identity,
            "adapters": [*map(list, self.adapters.defaults)],
            "kv_tokens": self.sizes.pool,
            "kv_bytes": self.sizes.pool * self.footprint.cell_bytes
            + self.sizes.slots * self.footprint.state_bytes,
        }

    def statistics(self) -> dict[str, float]:
        """Safe to call from any thread: it only reads numbers."""
        cell = self.footprint.cell_bytes
        tiers = {s.name: (s.used_bytes, s.budget, s.evictions) for s in self.tiers.stores} | {
            "pool": (self.pool.used_cells * cell, self.pool.capacity * cell, self._cache.evictions)
        }
        by_tier = {
            f"{tier}_{name}": figure
            for tier, figures in tiers.items()
            for name, figure in zip(("bytes", "budget", "evictions"), figures, strict=True)
        }
        busy, computing = self.loop.seconds_busy, self.loop.seconds_computing
        return vars(self.totals) | by_tier | {"seconds_busy": busy, "seconds_computing": computing}


def _open_stores(settings: WorkerSettings, publish: Publish) -> list[BlockStore]:
    stores: list[BlockStore] = [RamStore(settings.cache_ram, publish)] if settings.cache_ram else []
    if settings.cache_disk:
        stores.append(disk := DiskStore(settings.cache_dir, settings.cache_disk, publish))
        disk.tidy()
    return stores
