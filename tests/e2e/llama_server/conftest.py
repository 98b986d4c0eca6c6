import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import pytest

from bench import tools
from tests.support.servers import llama_server

BUILDS = {"packaged": tools.packaged_llama_server, "matching": tools.matching_llama_server}


COMPILING = pytest.StashKey[Future]()


def needs_compiling(item):
    return hasattr(item, "callspec") and item.callspec.params.get("build") == "matching"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The matching build compiles in the time that the other tests leave over."""
    items.sort(key=needs_compiling)
    if any(map(needs_compiling, items)) and not config.option.collectonly:
        tools.llama_source()
        background = ThreadPoolExecutor(1, initializer=os.nice, initargs=[19])
        config.stash[COMPILING] = background.submit(tools.matching_llama_server)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    if needs_compiling(item):  # before the test's own time limit starts
        wait([item.config.stash[COMPILING]])
    return (yield)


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
