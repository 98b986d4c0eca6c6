"""The settings that change no result on a CPU still reach llama.cpp."""

import ctypes
import re
from dataclasses import replace
from pathlib import Path

import llama_cpp
import psutil
import pytest

from engine.llama import library
from engine.protocol.machine import Machine
from engine.protocol.settings import WorkerSettings
from engine.worker.loading import load
from engine.worker.worker import Worker
from tests.support import tiny_variants


@pytest.fixture
def settings(tmp_path):
    model = tiny_variants.write_experts(tmp_path / "experts.gguf")
    budgets = {"spare_memory": 2**30, "cache_ram": 0, "cache_disk": 0}
    return lambda **more: WorkerSettings(
        model=model, name="m", cache_dir=tmp_path, **budgets, **more
    )


@pytest.fixture
def log():
    library.start()
    lines = []
    callback = llama_cpp.llama_log_callback(lambda _, text, __: lines.append(text.decode()))
    llama_cpp.llama_log_set(callback, ctypes.c_void_p())
    yield lines
    llama_cpp.llama_log_set(library._log_callback, ctypes.c_void_p())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, set()),
        ({"n_cpu_moe": 2}, {"0.ffn_up_exps", "1.ffn_up_exps"}),
        ({"cpu_moe": True}, {f"{layer}.ffn_up_exps" for layer in range(4)}),
        ({"n_cpu_moe": 1, "override_tensor": r"3\.attn_q=CPU"}, {"0.ffn_up_exps", "3.attn_q"}),
    ],
)
def test_the_tensors_that_are_asked_for_are_put_on_the_cpu(settings, log, flags, expected):
    load(settings(**flags)).model.close()
    moved = re.findall(r"tensor blk\.(\d\.\w+)\.weight .* overridden to CPU", "".join(log))
    assert {name for name in moved if "gate" not in name and "down" not in name} == expected


@pytest.mark.parametrize(
    ("flags", "is_mapped"),
    [
        ({}, True),
        ({"mlock": True}, True),
        ({"mmap": False}, False),
        ({"load_mode": "mlock"}, False),
    ],
)
def test_the_file_is_mapped_unless_the_flags_say_not_to(settings, flags, is_mapped):
    loaded = load(settings(**flags))
    mapped = {Path(region.path) for region in psutil.Process().memory_maps()}
    assert (loaded.settings.model in mapped) == is_mapped
    loaded.model.close()


def test_a_worker_starts_on_the_device_that_was_planned(settings, log):
    """llama.cpp offloads to any device that it is given, so the CPU stands in for a card."""
    library.start()
    card = replace(library.describe(library.device("CPU")), free_bytes=2**30, total_bytes=2**30)
    loaded = load(settings(gpu_layers=3, tensor_split="1"), Machine(2, 2**33, [card]))
    worker = Worker(loaded, lambda _: None)

    assert "using device CPU" in "".join(log) and loaded.device.endswith(" + CPU, 2 threads")
    assert 0 < loaded.gpu_memory() <= 2**30 and worker.sizes.slots == 30
    worker.loop.core.context.close()
