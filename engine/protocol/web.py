"""JSON bodies and server-sent events, as the worker and the gateway both speak them."""

import asyncio
import codecs
import re
from typing import Any

import orjson
from aiohttp import web

from engine.protocol.errors import Json, RequestError
from engine.protocol.settings import MAX_BODY_BYTES

DONE = b"data: [DONE]\n\n"
MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 2_000_000
UPLOAD_SECONDS = 60
ENCODINGS = ("gzip", "deflate", "br", "zstd")  # which aiohttp inflates, a bounded part at a time
MENDS_TEXT = web.RequestKey("mends_text", bool)
"""Set where an API reads broken Unicode as U+FFFD, and does not refuse it."""
MAX_LONE_SURROGATES = 100_000  # no other thread runs while they are replaced
LONE_SURROGATE = re.compile(
    rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\ud)[c-f][0-9a-f]{2})", re.IGNORECASE
)


async def read_body(request: web.Request) -> bytes:
    too_large = RequestError(f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    if request.headers.get("Content-Encoding", "").lower() not in ("", "identity", *ENCODINGS):
        raise RequestError(f"Content-Encoding must be one of {', '.join(ENCODINGS)}.", status=415)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise RequestError("The body is cut short or badly encoded.") from None
    except TimeoutError:
        raise RequestError(
            f"The body took over {UPLOAD_SECONDS} s to arrive.", status=408
        ) from None


async def read_json(request: web.Request) -> Json:
    data = await read_body(request)
    _check_values(data)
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


def _check_values(data: bytes) -> None:
    """Parsed, tiny values take 30 times their size. Each follows one of these three characters."""
    if len(data) > MAX_JSON_VALUES and sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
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
