"""llama-server answers 500 to much bad input, and SDKs would send that again.

A 500 stays one unless something shows that the request is to blame.
"""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from engine.protocol.errors import ContextOverflowError, Json, RequestError
from gateway.backends.client import BackendError
from gateway.request import calls
from gateway.request.calls import Post

# These compute nothing. A server that refuses one request there and takes this one is well.
HARMLESS: dict[str, Json] = {
    "/apply-template": {"messages": [{"role": "user", "content": "a"}]},
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": []},
}
# What it says while it reads a request for a route that has no such twin.
UNREADABLE = re.compile(
    r"\[json\.exception\.(type_error\.30\d|out_of_range\.40\d)\]"
    r'|"prompt" (is required|must not be empty|elements must be)'
    r"|Only no echo is supported|Unsupported param: "
    r"|Multimodal data provided|Failed to load image or audio file|Failed to tokenize prompt"
    r"|(image|audio|video) input is not supported|Invalid base64 value"
)
PAST_THE_BATCH = re.compile(r"input \((\d+) tokens\) is too large to process\..*size: (\d+)\)")


@asynccontextmanager
async def told_apart(post: Post, path: str, body: Json) -> AsyncIterator[None]:
    """Surrounds a request, and makes a 400 of a 500 that it has brought on itself."""
    try:
        yield
    except RequestError as error:
        if error.status == 500 and await _is_mistake(error, post, path, body):
            raise RequestError(error.message.strip()) from None
        raise


def batch_overflow(error: RequestError) -> ContextOverflowError | None:
    sizes = PAST_THE_BATCH.match(error.message)
    return ContextOverflowError(int(sizes[1]), int(sizes[2]), "input") if sizes else None


async def _is_mistake(error: RequestError, post: Post, path: str, body: Json) -> bool:
    if UNREADABLE.match(error.message) or batch_overflow(error):
        return True
    twin = "/apply-template" if path == calls.CHAT else path
    try:
        return (
            twin in HARMLESS
            and await _refusal(post, twin, body) == error.message
            and await _refusal(post, twin, HARMLESS[twin]) is None
        )
    except BackendError:
        return False


async def _refusal(post: Post, path: str, body: Json) -> str | None:
    try:
        await post(path, body)
    except RequestError as error:
        return error.message
    return None
