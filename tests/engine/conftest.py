import pytest

from tests.support.rig import Rig


@pytest.fixture
def start(models, tmp_path):
    """Starts engines that share one cache folder, and frees them afterwards."""
    rigs = []

    def start(kind="full", **settings):
        rigs.append(Rig(models.get(kind, kind), tmp_path, **settings))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.close()
