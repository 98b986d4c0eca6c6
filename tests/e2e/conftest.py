import pytest

from tests.support import servers


@pytest.fixture(scope="session")
def served(models):
    """A gateway on the plain tiny model, for tests that need no cold cache and no restart."""
    with servers.gateway("--model", models["full"], "--ctx", 2048) as server:
        yield server


@pytest.fixture
def redis():
    with servers.redis() as server:
        yield server


@pytest.fixture
def config(tmp_path):
    """Writes a config file, and gives the flags that load it."""

    def write(text):
        file = tmp_path / "warmslot.toml"
        file.write_text(text)
        return "--config", file

    return write
