import pytest
from huggingface_hub import constants

from tests.engine.models.local_hub import LocalHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback, used by this process and its children instead of the real one."""
    with LocalHub() as hub:
        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        settings = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "huggingface"),
            "HF_HUB_CACHE": str(tmp_path / "downloads"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
            # The client read these variables when it was imported.
            monkeypatch.setattr(constants, "ENDPOINT" if name == "HF_ENDPOINT" else name, value)
        yield hub


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"
