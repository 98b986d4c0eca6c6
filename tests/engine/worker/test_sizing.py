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


def fit(shape, footprint, gpu_memory, ask=sizing.fit, **settings):
    vocabulary = SimpleNamespace(size=shape["vocabulary"])
    model = SimpleNamespace(**shape | {"vocabulary": vocabulary, "trained_context": 131_072})
    budgets = {"spare_memory": 16 * GIB, "cache_ram": 0, "cache_disk": 0}
    worker = WorkerSettings(model="m", name="m", cache_dir="c", **budgets | settings)
    return ask(worker, model, footprint, gpu_memory)


def test_a_small_card_gets_a_smaller_batch_and_a_usable_context():
    small, large = (fit(*WIDE, gpu_memory) for gpu_memory in (4 * GIB, 60 * GIB))
    assert small.batch < large.batch and 8192 < small.context < large.context == 131_072


def test_layers_left_on_the_cpu_take_no_card_memory():
    assert fit(*LARGE, 3 * GIB, gpu_layers=20).context > 2 * fit(*LARGE, 3 * GIB).context


def test_too_little_memory_is_refused_rather_than_given_a_useless_context():
    with pytest.raises(StartupError, match="too little memory"):
        fit(*LARGE, GIB)


def test_a_gpu_that_shares_the_ram_gets_a_modest_pool_within_the_ram_that_is_spare():
    card, shared = (fit(*LARGE, 40 * GIB, gpu_shares_ram=does) for does in (False, True))
    assert shared.pool * 2**18 <= 0.4 * 16 * GIB < card.pool * 2**18
    with pytest.raises(StartupError, match=r"16\.0 GiB is free\. Lower"):
        fit(*LARGE, 40 * GIB, gpu_shares_ram=True, ctx=100_000)


def test_kv_that_is_not_offloaded_is_fitted_to_the_ram():
    assert fit(*LARGE, GIB, kv_offload=False).context == fit(*LARGE, None).context


@pytest.mark.parametrize(
    ("settings", "batch"),
    [
        ({"batch_size": 4096}, 2048),
        ({"batch_size": 4096, "ubatch_size": 4096}, 4096),
        ({"batch_size": 256, "ubatch_size": 1024}, 256),
        ({"ubatch_size": 1, "slots": 100}, 101),
    ],
)
def test_the_batch_follows_the_flags_but_holds_a_token_of_every_slot(settings, batch):
    assert fit(*LARGE, 60 * GIB, **settings).batch == batch


@pytest.mark.parametrize("settings", [{}, {"ctx": 8192}, {"gpu_layers": 20}])
@pytest.mark.parametrize("model", [LARGE, WIDE])
def test_a_worker_starts_in_the_least_memory_and_not_in_half_of_it(model, settings):
    for gpu_memory in (None, 20 * GIB):
        least = fit(*model, gpu_memory, sizing.least_memory, **settings)
        assert fit(*model, gpu_memory and least.gpu, spare_memory=least.ram, **settings)
        with pytest.raises(StartupError):
            fit(*model, gpu_memory and least.gpu // 2, spare_memory=least.ram // 2, **settings)
