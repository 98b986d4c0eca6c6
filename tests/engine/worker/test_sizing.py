from types import SimpleNamespace

import pytest

from engine.protocol.errors import StartupError
from engine.protocol.settings import WorkerSettings
from engine.worker import sizing

GIB = 2**30
# The shapes of a 32B model, and of Gemma 3 12B.
LARGE = (
    {"vocabulary": 152_000, "width": 5120, "layers": 64, "window": 0},
    sizing.Footprint(2**18, 0),
)
WIDE = (
    {"vocabulary": 262_000, "width": 3840, "layers": 48, "window": 1024},
    sizing.Footprint(2**16, 320 * 2**20),
)


def fit(shape, footprint, gpu_memory, **settings):
    vocabulary = SimpleNamespace(size=shape["vocabulary"])
    model = SimpleNamespace(**shape | {"vocabulary": vocabulary, "trained_context": 131_072})
    budgets = {"spare_memory": 16 * GIB, "cache_ram": 0, "cache_disk": 0}
    worker = WorkerSettings(model="m", name="m", cache_dir="c", **budgets, **settings)
    return sizing.fit(worker, model, footprint, gpu_memory)


def test_a_small_card_gets_a_smaller_batch_and_a_usable_context():
    small, large = (fit(*WIDE, gpu_memory) for gpu_memory in (4 * GIB, 60 * GIB))
    assert small.batch < large.batch and 8192 < small.context < large.context == 131_072


def test_layers_left_on_the_cpu_take_no_card_memory():
    assert fit(*LARGE, 3 * GIB, gpu_layers=20).context > 2 * fit(*LARGE, 3 * GIB).context


def test_too_little_memory_is_refused_rather_than_given_a_useless_context():
    with pytest.raises(StartupError, match="too little memory"):
        fit(*LARGE, GIB)
