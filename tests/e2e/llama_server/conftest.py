from functools import partial

import pytest

from bench import tools
from tests.support.servers import llama_server

BUILDS = {"packaged": tools.packaged_llama_server, "matching": tools.matching_llama_server}


def pytest_collection_finish(session):
    """Compiling takes longer than any one test may."""
    if any("program" in item.fixturenames for item in session.items):
        tools.matching_llama_server()


@pytest.fixture(params=BUILDS)
def build(request):
    return request.param


@pytest.fixture
def program(build):
    return BUILDS[build]()


@pytest.fixture
def start(program):
    return partial(llama_server, program=program)


@pytest.fixture
def folder(tmp_path):
    (slots := tmp_path / "slots").mkdir()
    return slots
