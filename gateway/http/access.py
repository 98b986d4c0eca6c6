"""What every request passes first: the key, the browser's origin, and the shape of any error."""

import asyncio
import ipaddress
import logging
import traceback
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from yarl import URL

from engine.protocol.errors import RequestError
from engine.protocol.web import HOLD, STEP_BYTES
from gateway import dialects
from gateway.auth.callers import USER
from gateway.auth.keys import Keyring
from gateway.config.settings import Settings
from gateway.http.responder import refusal
from gateway.observe.dashboard.routes import OPEN_FOLDER
from gateway.request.budget import Budget, hold_body, is_large

OPEN_PATHS = {"/", "/health", "/v1/health", "/dashboard"}  # the page asks for a key by itself
# Names that no public DNS can give out, so none can be pointed at us by an outsider.
PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc", ".home.arpa")
DISCARD_SECONDS = 5

log = logging.getLogger(__name__)


class Access:
    def __init__(self, settings: Settings, keyring: Keyring, budget: Budget) -> None:
        self._budget = budget
        self._keyring = keyring
        self._hosts = {name.lower() for name in (settings.host, *settings.allow_host)}
        self._origins = {origin.lower().rstrip("/") for origin in settings.allow_origin}

    def middleware(self) -> Middleware:
        @web.middleware
        async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
            response = await self._answer(request, handler)
            if not request.content.is_eof() and "Content-Encoding" in request.headers:
                await _discard_body(request, response)
            return response

        return check_access

    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if (preflight := self._check(request)) is not None:
                return preflight
            if USER not in request:
                return await handler(request)
            if pause := self._budget.pause_before(request[USER].name, request.content_length or 0):
                await asyncio.sleep(pause)
            with self._budget.account(request[USER].name):
                request[HOLD] = hold_body
                response = await handler(request)
                if is_large() and not response.prepared:
                    await _send(request, response)  # a slow reader keeps it in memory
                return response
        except RequestError as error:
            return _refusal(request, error)
        except web.HTTPClientError as error:
            message = f"{error.reason}: {request.method} {request.path}"
            return _refusal(request, RequestError(message, status=error.status))
        except Exception as error:
            # The message is left out, since it may quote the request.
            log.error("%s at %s", type(error).__name__, _origin_of(error))
            return _refusal(request, RequestError("The gateway failed.", status=500))

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin")
        if origin and (self._keyring.is_locked or origin.lower() in self._origins):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"
            response.headers["Vary"] = "Origin"

    def _check(self, request: web.Request) -> web.Response | None:
        self._keyring.refresh()
        if not self._keyring.is_locked and request.path != "/health":
            self._check_browser(request)
        if request.method == "OPTIONS":
            asked = request.headers.get("Access-Control-Request-Headers", "*")
            allowed = {
                "Access-Control-Allow-Headers": asked,
                "Access-Control-Allow-Methods": "GET, POST, DELETE",
            }
            return web.Response(status=204, headers=allowed)
        if request.path not in OPEN_PATHS and not request.path.startswith(OPEN_FOLDER):
            scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
            presented = (
                bearer if scheme.lower() == "bearer" else "",
                request.headers.get("x-api-key", ""),
            )
            request[USER] = self._keyring.identify(*(secret.strip() for secret in presented))
        return None

    def _check_browser(self, request: web.Request) -> None:
        """Without keys, any web page that the user visits could otherwise use the gateway."""
        if not self._is_own_name(request.host):
            message = "This host name is not the gateway's. Set keys, or add it with --allow-host."
            raise RequestError(message, status=403)
        if (origin := request.headers.get("Origin")) and not self._allows(origin, request.host):
            message = "Pages of this origin may not call the gateway. See --allow-origin."
            raise RequestError(message, status=403)

    def _allows(self, origin: str, host: str) -> bool:
        return origin.lower() in self._origins or origin.partition("://")[2] == host

    def _is_own_name(self, authority: str) -> bool:
        try:
            name = (URL.build(authority=authority).host or "").lower()
        except ValueError:
            return False
        if name in self._hosts or "." not in name or name.endswith(PRIVATE_SUFFIXES):
            return True
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name).version)
        return False


def _refusal(request: web.Request, error: RequestError) -> web.Response:
    response = refusal(dialects.dialect_of(request), error, {})
    if error.status in (408, 413) or request.content.exception():
        response.force_close()  # the body was given up on, so no request can follow it
    return response


async def _send(request: web.Request, response: web.StreamResponse) -> None:
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof()


async def _discard_body(request: web.Request, response: web.StreamResponse) -> None:
    """aiohttp would inflate the rest without a pause, and a few bytes can stand for gigabytes."""
    response.force_close()
    await _send(request, response)
    with suppress(TimeoutError, web.RequestPayloadError):
        async with asyncio.timeout(DISCARD_SECONDS):
            while await request.content.read(STEP_BYTES):  # noqa: ASYNC110
                await asyncio.sleep(0)
    request.content.set_exception(web.RequestPayloadError("The body was given up on."))


def _origin_of(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    return " < ".join(f"{frame.filename}:{frame.lineno}" for frame in reversed(frames))
