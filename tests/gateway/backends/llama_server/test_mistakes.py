"""Faults that a real llama-server cannot be made to have."""

import pytest

from engine.protocol.errors import RequestError
from gateway.backends.client import BackendError
from gateway.backends.llama_server.answers.mistakes import HARMLESS, told_apart
from gateway.request import calls


async def well(path, body):
    return {}


async def broken(path, body):
    raise RequestError("Compute error.", status=500)


async def gone(path, body):
    raise BackendError("it stopped answering")


async def choosy(path, body):
    if body != HARMLESS[path]:
        raise RequestError("Compute error.", status=500)


async def status_of(post, path):
    with pytest.raises(RequestError, match="Compute error") as caught:
        async with told_apart(post, path, {"messages": []}):
            await broken(path, {})
    return caught.value.status


@pytest.mark.parametrize("path", [calls.CHAT, calls.NATIVE, calls.EMBEDDINGS, "/tokenize"])
@pytest.mark.parametrize("post", [well, broken, gone])
async def test_a_fault_of_the_server_stays_a_500(post, path):
    assert await status_of(post, path) == 500


async def test_what_only_this_chat_brings_on_in_its_rendering_is_a_400():
    assert await status_of(choosy, calls.CHAT) == 400
