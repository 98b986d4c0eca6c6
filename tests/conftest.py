import gc
import os

import pytest
from hypothesis import settings

from tests.support import tiny_models

# Many processes share two cores, so none may keep idle threads spinning.
os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would stall the servers that run in this process


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The path of each tiny model: `full`, `window` and `hybrid`."""
    folder = tmp_path_factory.mktemp("models")
    paths = {kind: folder / f"{kind}.gguf" for kind in tiny_models.ARCHITECTURES}
    for kind, path in paths.items():
        tiny_models.write(kind, path)
    return paths


@pytest.fixture(params=list(tiny_models.ARCHITECTURES))
def kind(request):
    return request.param


@pytest.fixture
def adapters(tmp_path):
    paths = [tmp_path / f"adapter-{seed}.gguf" for seed in range(2)]
    for seed, path in enumerate(paths):
        tiny_models.write_adapter(path, seed=seed)
    return paths
