"""HTTP to one server. Its refusals become RequestError, and its failures BackendError."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from aiohttp.abc import AbstractResolver, ResolveResult

from engine.protocol.errors import ContextOverflowError, Json, RequestError
from gateway.backends import large_replies
from gateway.request.budget import passing

CONNECT_SECONDS = 5
CLOSE_SECONDS = 1
IDLE_CONNECTION_SECONDS = 2  # each holds one of llama-server's few HTTP threads
MAX_EVENT_BYTES = 64 * 2**20
EVENT_STATUSES = {"invalid_request_error": 400, "unavailable_error": 503}

Arrivals = AsyncIterator[list[Json]]


class BackendError(Exception):
    """The server could not answer, so another one might."""


class NotJsonError(BackendError):
    pass


class LostError(BackendError):
    """The server died or froze while it had the request."""


class StaleError(BackendError):
    """What was known of the server no longer holds, though it may be perfectly well."""


class RefusalError(BackendError):
    """The server turned a request away, though it may be perfectly well."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ForbiddenError(RefusalError):
    pass


class Client:
    def __init__(
        self,
        url: str,
        *,
        unix_socket: Path | None = None,
        address: str | None = None,
        key: str | None = None,
        tls: ssl.SSLContext | bool = True,
    ) -> None:
        """`address` picks one of the machines that the URL's host name resolves to."""
        self.url = url
        self._unix_socket = unix_socket
        self._address = address
        self._tls = tls
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"
        self._session: aiohttp.ClientSession | None = None
        self._deadlines: set[asyncio.Timeout] = set()

    def fail_requests(self) -> None:
        """Closing the session would not do: aiohttp never wakes a reader in mid-body."""
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            with suppress(TimeoutError):  # it waits for a frozen server to take what was sent
                await asyncio.wait_for(session.close(), CLOSE_SECONDS)

    async def get(self, path: str, **query: str) -> Any:
        async with self.open("GET", path, query=query) as response:
            with passing():
                return await read_json(response)

    async def post(self, path: str, body: Json, **query: str) -> Any:
        async with self.open("POST", path, orjson.dumps(body), query=query) as response:
            with passing():
                return await read_json(response)

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        data: bytes | None = None,
        *,
        headers: dict[str, str] | None = None,
        query: dict[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """An accepted request. Leaving before its end closes the connection, which cancels it."""
        session = self._session = self._session or self._connect()
        options: Json = {
            "data": data,
            "headers": headers,
            "params": query,
            "allow_redirects": False,
        }
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                async with await _request(session, method, self.url + path, options) as response:
                    if response.status != 200:
                        raise as_error(await _error_body(response), response.status)
                    yield response
        except aiohttp.ClientError as error:
            is_cut = isinstance(error, aiohttp.ClientPayloadError)
            reason = "its answer was cut off" if is_cut else str(error) or type(error).__name__
            is_unsent = isinstance(error, aiohttp.ClientConnectorError)
            raise (BackendError if is_unsent else LostError)(reason) from error
        except TimeoutError:
            if deadline.expired():
                raise LostError("it stopped answering") from None
            raise
        finally:
            self._deadlines.discard(deadline)

    def _connect(self) -> aiohttp.ClientSession:
        pooling: Json = {"limit": 0, "keepalive_timeout": IDLE_CONNECTION_SECONDS}
        connector: aiohttp.BaseConnector
        if self._unix_socket:
            connector = aiohttp.UnixConnector(str(self._unix_socket), **pooling)
        else:
            resolver = _FixedResolver(self._address) if self._address else None
            connector = aiohttp.TCPConnector(ssl=self._tls, resolver=resolver, **pooling)
        return aiohttp.ClientSession(
            connector=connector,
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
            read_bufsize=2**18,
        )


async def _request(
    session: aiohttp.ClientSession, method: str, url: str, options: Json
) -> aiohttp.ClientResponse:
    try:
        return await session.request(method, url, **options)
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
        if session.closed or isinstance(error, aiohttp.ClientConnectorError):
            raise
        # The server closed a kept-alive connection just as we used it.
        try:
            return await session.request(method, url, **options)
        except aiohttp.ClientConnectorError as refused:
            raise LostError(str(refused)) from error


async def read_json(response: aiohttp.ClientResponse, *, keeps_bulk: bool = False) -> Any:
    """A large one is charged to the request's key as it arrives."""
    size = response.content_length
    if size is not None and size <= large_replies.SMALL_BYTES:
        body = _parse(await response.read())
    else:
        body = await _read_in_steps(response, keeps_bulk=keeps_bulk)
    if response.status == 200 and isinstance(body, dict) and body.get("error"):
        raise as_error(body, 200)  # as LM Studio does
    return body


async def _read_in_steps(response: aiohttp.ClientResponse, *, keeps_bulk: bool) -> Any:
    parts = response.content.iter_chunked(large_replies.STEP_BYTES)
    try:
        return await large_replies.read(parts, keeps_bulk=keeps_bulk)
    except orjson.JSONDecodeError:
        raise NotJsonError("its answer is not JSON") from None


async def expect_stream(response: aiohttp.ClientResponse) -> None:
    if response.content_type == "application/json":
        await read_json(response)  # which raises what it says, if that is a refusal
        raise BackendError("it does not stream")


async def read_events(response: aiohttp.ClientResponse) -> Arrivals:
    """The chunks of a server-sent stream, as many at a time as have arrived."""
    parser = EventParser()
    async for data in response.content.iter_any():
        arrived = parser.feed(data)
        if chunks := list(takewhile(lambda chunk: "error" not in chunk, arrived)):
            yield chunks
        if len(chunks) < len(arrived):
            raise as_error(arrived[len(chunks)])


@contextmanager
def as_expected() -> Iterator[None]:
    """Surrounds the reading of an answer that is taken to have its usual shape."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise BackendError("its answer is malformed") from error


class EventParser:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[Json]:
        complete, newline, rest = data.rpartition(b"\n")
        lines = (bytes(self._unfinished) + complete).split(b"\n") if newline else []
        if newline:
            self._unfinished.clear()
        self._unfinished += rest
        if len(self._unfinished) > MAX_EVENT_BYTES:
            raise BackendError("an event of the stream has no end")
        chunks = []
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"error":  # older builds of llama-server
                chunks.append({"error": _parse(value)})
            elif field == b"data" and value.strip() not in (b"[DONE]", b"null", b""):
                chunks.append(_parse(value))
        if not all(isinstance(chunk, dict) for chunk in chunks):
            raise BackendError("an event of the stream is not an object")
        return chunks


def as_error(body: Any, status: int | None = None) -> Exception:
    """What an error reply means, or an error event, which has no status of its own."""
    detail = body.get("error") if isinstance(body, dict) else None
    detail = detail if isinstance(detail, dict) else {"message": detail}
    message, code = str(detail.get("message") or f"HTTP {status}"), detail.get("code")
    sizes = (detail.get("n_prompt_tokens"), detail.get("n_ctx"))
    param = detail.get("param") if isinstance(detail.get("param"), str) else None
    if isinstance(sizes[0], int) and isinstance(sizes[1], int):
        return ContextOverflowError(sizes[0], sizes[1], param or "messages")
    if status is None or status == 200:
        named = EVENT_STATUSES.get(str(detail.get("type")), 400 if status else 500)
        status = code if isinstance(code, int) else named
    if status == 401:  # its message may quote the key
        return ForbiddenError("it needs a key, or refuses the one given", status)
    if status in (403, 503):
        return (ForbiddenError if status == 403 else RefusalError)(message, status)
    if not 400 <= status <= 501:
        return BackendError(message)
    name, wait = code if isinstance(code, str) else None, 1 if status == 429 else None
    return RequestError(message, param=param, status=status, code=name, retry_after=wait)


async def _error_body(response: aiohttp.ClientResponse) -> Any:
    if (await response.read()).startswith(b"proxy error"):  # from llama-server's router
        raise StaleError("the model's process has gone")
    try:
        return _parse(await response.read())
    except BackendError:
        return None


def _parse(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        raise NotJsonError("its answer is not JSON") from None


class _FixedResolver(AbstractResolver):
    """The request keeps its host name, for TLS and the Host header, but goes to this address."""

    def __init__(self, address: str) -> None:
        self._address = address

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        return [
            ResolveResult(
                hostname=host, host=self._address, port=port, family=family, proto=0, flags=0
            )
        ]

    async def close(self) -> None:
        pass
