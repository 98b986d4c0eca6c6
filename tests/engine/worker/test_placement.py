"""The plan for machines that are described rather than present."""

from dataclasses import replace

import pytest

from engine.protocol.errors import StartupError
from engine.protocol.machine import Gpu, Machine, Weights
from engine.protocol.settings import WorkerSettings
from engine.protocol.survey import Memory
from engine.worker import placement

GIB = 2**30


def gpu(name, description, size, **more):
    return Gpu(name, description, name.rstrip("0123456789"), size * GIB, size * GIB, **more)


RTX, SMALL_RTX = gpu("CUDA0", "RTX 4090", 24, bus_id="1"), gpu("CUDA1", "RTX 3060", 12, bus_id="2")
RADEON = gpu("Vulkan0", "Radeon 8060S", 60, is_integrated=True)
SERVER = Machine(16, 64 * GIB)
DESKTOP = replace(SERVER, gpus=[RTX])
TWO_CARDS = replace(SERVER, gpus=[RTX, SMALL_RTX])
STRIX_HALO = replace(SERVER, gpus=[RADEON])
MAC = Machine(8, 32 * GIB, [gpu("MTL0", "Apple M2 Max", 24)])


def plan(machine, *, plain=0, repacked=0, on=None, spare=20, **settings):
    on_gpus = {name: size * GIB for name, size in (on or {}).items()}
    in_ram = plain * GIB, repacked * GIB
    weights = Weights(sum(in_ram) + sum(on_gpus.values()), 48, *in_ram, on_gpus)
    budgets = {"spare_memory": spare * GIB, "cache_ram": 0, "cache_disk": 0}
    worker = WorkerSettings(model="m", name="m", cache_dir="c", **budgets, **settings)
    return placement.plan(worker, machine, weights)


def devices(machine, **settings):
    return plan(machine, **settings).settings.device


def test_without_a_gpu_the_flags_for_one_change_nothing():
    planned = plan(SERVER, plain=8, gpu_layers=999, split_mode="tensor", main_gpu=1, workers=2)
    own = planned.settings
    assert (own.gpu_layers, own.split_mode, own.threads, planned.gpu_memory) == (0, None, 8, None)


def test_an_integrated_gpu_is_used_unless_there_is_a_card():
    assert devices(STRIX_HALO) == ("Vulkan0",)
    assert devices(replace(SERVER, gpus=[RADEON, RTX])) == ("CUDA0",)
    assert devices(replace(SERVER, gpus=[RADEON, RTX]), device="vulkan0") == ("Vulkan0",)


def test_a_gpu_that_two_backends_see_counts_once():
    twice = replace(SERVER, gpus=[RTX, replace(RTX, name="Vulkan0", backend="Vulkan")])
    assert devices(twice) == ("CUDA0",) and placement.card_memory(twice) == 24 * GIB
    rocm = replace(RADEON, name="ROCm0", backend="ROCm")
    assert devices(replace(SERVER, gpus=[rocm, RADEON])) == ("ROCm0",)


def test_memory_that_a_gpu_shares_counts_as_ram():
    mac = plan(MAC, plain=1, on={"MTL0": 10}, workers=2)
    assert mac.weights == Memory(ram=11 * GIB) and mac.settings.spare_memory == 20 * GIB
    halo = plan(STRIX_HALO, plain=1, on={"Vulkan0": 10}, workers=2)
    assert halo.weights == Memory(ram=21 * GIB) and halo.settings.spare_memory == 15 * GIB
    assert mac.settings.gpu_shares_ram and halo.settings.gpu_shares_ram
    assert placement.card_memory(MAC) == placement.card_memory(STRIX_HALO) == 0


def test_memory_that_was_set_aside_for_an_integrated_gpu_is_its_own():
    carved = Machine(16, 32 * GIB, [replace(RADEON, free_bytes=96 * GIB, total_bytes=96 * GIB)])
    planned = plan(carved, on={"Vulkan0": 60}, spare=7)
    assert (planned.weights, planned.gpu_memory) == (Memory(gpu=60 * GIB), 36 * GIB)


def test_each_worker_pays_for_weights_that_are_repacked_or_not_mapped():
    def spare(**settings):
        return plan(SERVER, **settings).settings.spare_memory / GIB

    assert spare(plain=2, repacked=16) == spare(plain=18, workers=4) == 20
    assert spare(plain=2, repacked=16, workers=4) == 20 - 12
    assert (
        spare(plain=18, workers=2, mmap=False) == spare(plain=18, workers=2, load_mode="dio") == 11
    )
    with pytest.raises(StartupError, match=r"66\.0 GiB in all.*--no-repack"):
        spare(plain=2, repacked=16, workers=4, spare=8)


@pytest.mark.parametrize(
    ("settings", "threads"),
    [
        ({}, 1),
        ({"gpu_layers": 999, "override_tensor": "output=CUDA0"}, 1),
        ({"gpu_layers": 48}, 16),
        ({"gpu_layers": 999, "cpu_moe": True}, 16),
        ({"n_cpu_moe": 12, "workers": 2}, 8),
        ({"override_tensor": "exps=CPU"}, 16),
        ({"kv_offload": False}, 16),
        ({"cpu_moe": True, "threads": 3}, 3),
    ],
)
def test_whatever_the_cpu_computes_gets_all_its_threads(settings, threads):
    assert plan(DESKTOP, **settings).settings.threads == threads


def test_experts_on_the_cpu_leave_their_room_to_the_cache():
    planned = plan(DESKTOP, repacked=55, on={"CUDA0": 5}, cpu_moe=True)
    assert (planned.gpu_memory, planned.device) == (19 * GIB, "RTX 4090 + CPU, 16 threads")
    with pytest.raises(StartupError, match=r"60\.0 GiB on CUDA0, which has 24\.0 GiB.*--n-cpu-moe"):
        plan(DESKTOP, on={"CUDA0": 60})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("CUDA0", "CUDA1")),
        ({"workers": 3, "number": 1}, ("CUDA1",)),
        ({"workers": 3, "number": 2}, ("CUDA0",)),
        ({"workers": 2, "tensor_split": "2,1"}, ("CUDA0", "CUDA1")),
        ({"split_mode": "none"}, ("CUDA0",)),
        ({"split_mode": "none", "main_gpu": 1, "workers": 2}, ("CUDA1",)),
        ({"split_mode": "none", "main_gpu": 1, "device": "CUDA1,CUDA0"}, ("CUDA0",)),
        ({"split_mode": "none", "main_gpu": -1}, ("none",)),
        ({"device": "none"}, ("none",)),
        ({"gpu_layers": 0}, ()),
    ],
)
def test_a_workers_gpus_follow_the_flags(settings, expected):
    assert devices(TWO_CARDS, **settings) == expected


def test_the_gpu_that_fills_first_limits_the_cache():
    def room(on, **settings):
        return round(plan(TWO_CARDS, on=on, **settings).gpu_memory / GIB, 3)

    assert room({"CUDA0": 12, "CUDA1": 6}) == 18
    assert room({"CUDA0": 9, "CUDA1": 9}, tensor_split="1,1") == 6
    assert room({"CUDA0": 18}, tensor_split="1") == 6
    assert room({"CUDA0": 18}, split_mode="row", main_gpu=1) == 6
    assert room({"CUDA0": 8}, workers=3) == 4
    assert room({"CUDA1": 8}, workers=3, number=1) == 4
    assert room({"CUDA0": 6, "CUDA1": 3}, gpu_budget=18 * GIB) == 9


def test_what_others_hold_on_a_card_is_not_planned_with():
    busy = replace(SERVER, gpus=[replace(RTX, free_bytes=15 * GIB)])
    assert plan(busy, on={"CUDA0": 10}).gpu_memory == 5 * GIB


@pytest.mark.parametrize(
    ("machine", "settings", "cause"),
    [
        (DESKTOP, {"device": "CUDA1"}, r"no CUDA1.*finds CUDA0 \(RTX 4090\)"),
        (SERVER, {"device": "CUDA0"}, "finds no GPU"),
        (DESKTOP, {"split_mode": "none", "main_gpu": 1}, "numbered 0 to 0"),
    ],
)
def test_a_gpu_that_is_not_there_is_named(machine, settings, cause):
    with pytest.raises(StartupError, match=cause):
        plan(machine, **settings)
