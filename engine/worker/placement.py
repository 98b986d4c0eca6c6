"""Plans a worker's devices, threads and memory. It is pure, so tests can describe any machine."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine.protocol.errors import StartupError
from engine.protocol.machine import Gpu, Machine, Weights, size_in_words
from engine.protocol.settings import WorkerSettings
from engine.protocol.survey import Memory

METAL = "MTL"


@dataclass(frozen=True)
class Plan:
    settings: WorkerSettings
    """With the devices, the layers, the threads and the spare RAM that the worker really has."""
    device: str
    gpu_memory: int | None
    """The bytes that its GPUs have left for a cache, if it has any."""
    uses_cores: bool
    weights: Memory
    """Of all the model's workers together."""


def plan(settings: WorkerSettings, machine: Machine, weights: Weights) -> Plan:
    """`weights` are those of a model that was loaded with `placed(settings, machine)`."""
    gpus, own = _own_gpus(settings, machine), placed(settings, machine)
    shares_ram = any(_shares_ram(gpu, machine) for gpu in gpus)
    needed = _of_all_workers(own, gpus, weights, shares_ram)
    # The gateway has set one copy of the file aside.
    ram = settings.spare_memory - max(0, needed.ram - weights.in_file) // settings.workers
    if ram < 0:
        raise StartupError(
            f"Each worker needs its own copy of some weights, {size_in_words(needed.ram)} in all, "
            "and there is too little RAM. Use fewer --workers, or share the weights with "
            "--no-repack and --mmap."
        )

    cores = max(1, machine.cores // settings.workers)
    needs_cores = not gpus or _computes_on_cpu(own, weights.layers)
    # If the CPU only looks up embeddings, a team of threads would wait for its slowest member.
    threads = settings.threads or (cores if needs_cores else 1)
    own = own.model_copy(
        update={"threads": threads, "spare_memory": ram, "gpu_shares_ram": shares_ram}
    )
    cpu = [f"CPU, {threads} threads"] * needs_cores
    device = " + ".join([*(gpu.description for gpu in gpus), *cpu])
    if not gpus:
        return Plan(own, device, None, needs_cores, needed)
    neighbours = sum(
        gpus == _own_gpus(settings.model_copy(update={"number": number}), machine)
        for number in range(settings.workers)
    )
    return Plan(own, device, _room(own, gpus, weights, neighbours), needs_cores, needed)


def placed(settings: WorkerSettings, machine: Machine) -> WorkerSettings:
    """The part of the plan that loading the weights needs: their devices."""
    if gpus := _own_gpus(settings, machine):
        main_gpu = 0 if len(gpus) == 1 else settings.main_gpu
        names = tuple(gpu.name for gpu in gpus)
        return settings.model_copy(update={"device": names, "main_gpu": main_gpu})
    # With -ngl 0 alone, llama.cpp still computes long prompts on a GPU.
    device = ("none",) if settings.gpu_layers else settings.device
    named = tuple(gpu.name for gpu in _named(device, machine)) or ("none",) * bool(device)
    return settings.model_copy(update={"gpu_layers": 0, "device": named, "split_mode": None})


def card_memory(machine: Machine) -> int:
    return sum(gpu.total_bytes for gpu in _usual(machine) if not _shares_ram(gpu, machine))


def _usual(machine: Machine) -> list[Gpu]:
    """Those that llama.cpp takes unless told: each card once, or else the integrated GPUs."""
    cards: dict[str, Gpu] = {}
    for gpu in machine.gpus:
        if not gpu.is_integrated:
            cards.setdefault(gpu.bus_id or gpu.name, gpu)
    return [*cards.values()] or [g for g in machine.gpus if g.backend == machine.gpus[0].backend]


def _named(names: Sequence[str], machine: Machine) -> list[Gpu]:
    known = {gpu.name.lower(): gpu for gpu in machine.gpus}
    if [name.lower() for name in names] == ["none"]:
        return []
    if unknown := [name for name in names if name.lower() not in known]:
        listing = ", ".join(f"{gpu.name} ({gpu.description})" for gpu in machine.gpus)
        raise StartupError(
            f"--device: there is no {unknown[0]}. This build of llama.cpp finds "
            f"{listing or 'no GPU'}."
        )
    return [known[name.lower()] for name in names]


def _own_gpus(settings: WorkerSettings, machine: Machine) -> list[Gpu]:
    """A lone worker spreads over them all. Several take one each in turn, unless told to split."""
    gpus = _named(settings.device, machine) if settings.device else _usual(machine)
    mode, main = settings.split_mode, settings.main_gpu
    if not (gpus and settings.gpu_layers) or (mode == "none" and main == -1):
        return []
    if mode in ("none", "row") and main and main >= len(gpus):
        raise StartupError(f"--main-gpu {main}: the GPUs are numbered 0 to {len(gpus) - 1}.")
    if mode == "none" and main is not None:
        return [gpus[main]]
    is_told = mode is not None or any(settings.tensor_split)
    takes_one = mode == "none" or (settings.workers > 1 and not is_told)
    return [gpus[settings.number % len(gpus)]] if takes_one else gpus


def _shares_ram(gpu: Gpu, machine: Machine) -> bool:
    """An integrated GPU with clearly more than all the RAM has had its own set aside at boot."""
    if gpu.is_integrated:
        return gpu.total_bytes <= 1.05 * machine.ram_bytes
    return gpu.backend == METAL and gpu.description.startswith("Apple")


def _computes_on_cpu(settings: WorkerSettings, layers: int) -> bool:
    return bool(
        0 <= settings.gpu_layers <= layers  # the output counts as one more layer
        or settings.cpu_moe
        or settings.n_cpu_moe
        or settings.n_cpu_ffn
        or any(rule.endswith("CPU") for rule in settings.override_tensor)
        or not settings.kv_offload
    )


def _of_all_workers(
    settings: WorkerSettings, gpus: list[Gpu], weights: Weights, shares_ram: bool
) -> Memory:
    offloaded, mappable, private = sum(weights.on_gpus.values()), weights.plain, weights.repacked
    if shares_ram and gpus[0].backend == METAL:
        mappable += offloaded  # Metal computes on the file's own pages
    elif shares_ram:
        private += offloaded
    copies = 1 if settings.maps_weights else settings.workers
    return Memory(
        ram=mappable * copies + private * settings.workers,
        gpu=0 if shares_ram else offloaded * settings.workers,
    )


def _room(settings: WorkerSettings, gpus: list[Gpu], weights: Weights, neighbours: int) -> int:
    """KV is divided as the layers are, so the GPU that fills first sets the limit for them all."""
    parts = [*settings.tensor_split, *[0.0] * len(gpus)][: len(gpus)]
    if not any(parts):
        parts = [max(1, gpu.free_bytes) for gpu in gpus]
    shares = [part / sum(parts) for part in parts]
    budget = settings.gpu_budget
    rooms = [budget / settings.workers - sum(weights.on_gpus.values())] if budget else []
    for number, (gpu, share) in enumerate(zip(gpus, shares, strict=True)):
        held = weights.on_gpus.get(gpu.name, 0)
        if settings.split_mode in ("row", "tensor"):  # one buffer then spans the GPUs
            held = int(share * sum(weights.on_gpus.values()))
        if held > (whole := gpu.total_bytes // neighbours):
            raise StartupError(
                f"The weights need {size_in_words(held)} on {gpu.name}, which has "
                f"{size_in_words(whole)}{' for each worker' * (neighbours > 1)}. Keep some on the "
                "CPU with --n-cpu-moe or --gpu-layers."
            )
        room = min(whole, gpu.free_bytes) - held
        kv_share = number == (settings.main_gpu or 0) if settings.split_mode == "row" else share
        if kv_share:
            rooms.append(room / kv_share)
    return int(min(rooms))
