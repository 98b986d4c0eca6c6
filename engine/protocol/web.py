"""JSON bodies and server-sent events, as the worker and the gateway both speak them."""

import asyncio
import codecs
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import orjson
from aiohttp import web

from engine.protocol.errors import Json, RequestError
from engine.protocol.settings import MAX_BODY_BYTES

USER_HEADER = "X-Warmslot-User"
"""The name of the key that a request is for, percent-encoded. A worker shares its slots by it."""
DONE = b"data: [DONE]\n\n"
MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 2_000_000
UPLOAD_SECONDS = 60
ENCODINGS = ("gzip", "deflate", "br", "zstd")  # which aiohttp inflates, a bounded part at a time
MENDS_TEXT = web.RequestKey("mends_text", bool)
"""Set where an API reads broken Unicode as U+FFFD, and does not refuse it."""
HOLD = web.RequestKey[Callable[[int], None]]("hold")
"""Told of the memory that a body will take, before it does. It may raise RequestError."""
PARSED = web.RequestKey[Json]("parsed")
"""Where a handler that has read the body leaves it for the next."""
STEP_BYTES = 2**18
COPIES = 4  # of a body: as it came, parsed, in outline, and on its way on
MAX_LONE_SURROGATES = 100_000  # no other thread runs while they are replaced
LONE_SURROGATE = re.compile(
    rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f][0-9a-f]{2})", re.IGNORECASE
)


class Tally(NamedTuple):
    """What can be said of JSON without parsing it. Punctuation within text counts too."""

    size: int
    containers: int
    commas: int

    @classmethod
    def of(cls, data: bytes) -> "Tally":
        codes = np.frombuffer(data, np.uint8)
        containers = np.count_nonzero(codes | 0x20 == ord("{"))  # which `[` becomes too
        return cls(len(data), int(containers), int(np.count_nonzero(codes == ord(","))))

    @property
    def memory(self) -> int:
        return COPIES * self.size + 256 * self.containers + 40 * self.commas


async def read_body(request: web.Request, *, is_json: bool = False) -> bytes:
    """It can be read once."""
    declared, hold = request.content_length or 0, request.get(HOLD, lambda _: None)
    _check_size(declared)
    if request.headers.get("Content-Encoding", "").lower() not in ("", "identity", *ENCODINGS):
        raise RequestError(f"Content-Encoding must be one of {', '.join(ENCODINGS)}.", status=415)
    hold(held := COPIES * declared)
    data, values, memory = bytearray(), 0, 0
    try:
        async with asyncio.timeout(None if request.content.is_eof() else UPLOAD_SECONDS):
            while part := await request.content.read(STEP_BYTES):
                _check_size(len(data) + len(part))
                tally = Tally.of(part) if is_json else Tally(len(part), 0, 0)
                _check_values(values := values + tally.containers + tally.commas)
                if (memory := memory + tally.memory) > held:
                    hold(memory - held)
                    held = memory
                data += part
                if len(data) > STEP_BYTES:  # a compressed body never has to wait for the socket
                    await asyncio.sleep(0)
    except web.RequestPayloadError:
        raise RequestError("The body is cut short or badly encoded.") from None
    except TimeoutError:
        raise RequestError(
            f"The body took over {UPLOAD_SECONDS} s to arrive.", status=408
        ) from None
    return bytes(data)


async def read_json(request: web.Request) -> Json:
    if PARSED in request:
        body: Json = request.pop(PARSED)
        return body
    return await parse_json(await read_body(request, is_json=True), request)


async def parse_json(data: bytes, request: web.Request) -> Json:
    try:
        body = await _parse(data.removeprefix(codecs.BOM_UTF8), request)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    _check_depth(body)
    return body


async def _parse(data: bytes, request: web.Request) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        if not request.get(MENDS_TEXT):
            raise
    return orjson.loads(await asyncio.to_thread(_mended, data))


def _mended(data: bytes) -> bytes:
    # No UTF-8 has this byte. It stands in for escaped backslashes, which begin no escape.
    valid = data.decode(errors="replace").encode().replace(rb"\\", b"\xff")
    whole = LONE_SURROGATE.sub("\ufffd".encode(), valid, count=MAX_LONE_SURROGATES)
    return whole.replace(b"\xff", rb"\\")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)


def _check_values(values: int) -> None:
    if values > MAX_JSON_VALUES:
        message = f"The body has more than {MAX_JSON_VALUES} JSON values, commas in text included."
        raise RequestError(message, status=413)


def _check_depth(body: Json) -> None:
    """orjson writes 254 levels at most, so it does the counting at its own speed."""
    wrapped: Any = body
    for _ in range(254 - MAX_JSON_DEPTH):
        wrapped = [wrapped]
    try:
        orjson.dumps(wrapped)
    except orjson.JSONEncodeError:
        raise RequestError(f"The body nests more than {MAX_JSON_DEPTH} levels deep.") from None


def json_response(
    body: Any, status: int = 200, headers: dict[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=orjson.dumps(body), status=status, headers=headers, content_type="application/json"
    )


def event(data: Any, name: str | None = None) -> bytes:
    prefix = b"event: %s\n" % name.encode() if name else b""
    return b"%sdata: %s\n\n" % (prefix, orjson.dumps(data))
