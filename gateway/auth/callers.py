"""The user behind an HTTP request, once `Access` has checked the key."""

from aiohttp import web

from engine.protocol.errors import RequestError
from gateway.auth.keys import User

USER = web.RequestKey("user", User)


def require_admin(request: web.Request) -> None:
    """Other teams' hit counts and timings would tell a user what they have asked."""
    if not request[USER].is_admin:
        raise RequestError("This needs an admin key.", status=403)
