"""Stored responses, and the history that a request refers to.

A response leaves three entries, each on a shelf of its own kind. So the whole histories that some
clients send with every request cannot push out the small items that others refer to.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import orjson
from aiohttp import web
from pydantic import Field

from engine.protocol.errors import Json, RequestError
from engine.protocol.options import MAX_MESSAGES, Fields
from engine.protocol.web import COPIES
from gateway.auth.callers import USER
from gateway.dialects.responses.items import Input, as_input
from gateway.request.budget import aside, hold_body
from gateway.state.seals import Seal, derived, new_secret
from gateway.state.shelves import Entry, Shelves, TooLargeError, UnavailableError, size_of
from gateway.state.shelves_in_redis import RedisShelves

SHELVES = web.AppKey[Shelves | RedisShelves]("shelves")
MAX_HISTORY_BYTES = 16 * 2**20  # Redis does nothing else while it moves them
MAX_ID_LENGTH = 256
ITEM_SECRET_LENGTH = 32
STORED_COPIES = 8  # as it was read, opened and parsed, and then as in any request

TURN = "turn"
"""What a response added to its conversation, and the id of the response before."""
ITEMS = "items"
"""Its output, by item id."""
RESPONSE = "response"
"""The object that the client was sent."""


class _Referring(Fields):
    previous_response_id: Annotated[str, Field(max_length=MAX_ID_LENGTH)] = ""
    input: Annotated[Input[Any], Field(max_length=MAX_MESSAGES)] = []


@dataclass(frozen=True)
class History:
    """A request's items, as clients write them, with nothing left to look up."""

    previous_id: str
    earlier: list[Json]
    earlier_bytes: int
    input: list[Any]


def new_response_id() -> str:
    return f"resp_{new_secret()}"


def item_secret(response_id: str) -> str:
    """Item ids start with this. Applications hand them to browsers, so they open only the items."""
    return derived(response_id, ITEMS).hex()[:ITEM_SECRET_LENGTH]


class Memory:
    """What the caller's scope has stored."""

    def __init__(self, request: web.Request) -> None:
        self._shelves = request.app[SHELVES]
        self._scope = request[USER].scope

    async def recall(self, body: Json) -> History:
        """All that the request refers to, in one read. Raises RequestError if any of it is gone."""
        sent = await aside(_Referring.read, body)
        previous, items = sent.previous_response_id, [*sent.input]
        references = {at: _id_in(item, at) for at, item in enumerate(items) if _is_reference(item)}
        seals = {s: self._seal(s, ITEMS) for s in set(map(_secret_in, references.values()))}
        wanted = [*seals.values(), *([self._seal(previous, TURN)] if previous else [])]
        found = await self._read(wanted) if wanted else {}
        hold_body(STORED_COPIES * sum(map(len, found.values())))
        earlier, size = await aside(self._conversation, previous, found)
        outputs = await aside(
            lambda: {
                secret: orjson.loads(seal.open(found) or "{}") for secret, seal in seals.items()
            }
        )
        room = MAX_HISTORY_BYTES - size
        for at, item_id in references.items():
            if (item := outputs[_secret_in(item_id)].get(item_id)) is None:
                raise _not_found(f"Item with id '{item_id}'", param=f"input.{at}", status=404)
            # One item may be referred to many times.
            if (room := room - len(orjson.dumps(item))) < 0:
                raise _too_large()
            items[at] = item
        hold_body(COPIES * (MAX_HISTORY_BYTES - size - room))
        return History(previous, earlier, size, items)

    async def keep(self, history: History, response: Json) -> bool:
        """Whether it was stored. A reply is worth having even if it cannot be continued."""
        entries = await aside(self._entries, history, response)
        if history.earlier_bytes + sum(size_of(e.data) for e in entries) > MAX_HISTORY_BYTES:
            return False
        try:
            return await self._shelves.write(entries)
        except UnavailableError:
            return False

    def _entries(self, history: History, response: Json) -> list[Entry]:
        own_id, previous, output = response["id"], history.previous_id, as_input(response["output"])
        by_id = {item["id"]: kept for item, kept in zip(response["output"], output, strict=True)}
        turn = orjson.dumps([previous, [*history.input, *output]])
        return [
            self._seal(own_id, TURN).entry(turn, self._seal(previous, TURN) if previous else None),
            self._seal(item_secret(own_id), ITEMS).entry(orjson.dumps(by_id)),
            self._seal(own_id, RESPONSE).entry(orjson.dumps(response)),
        ]

    async def response(self, response_id: str) -> bytes:
        seal = self._seal(response_id, RESPONSE)
        if (stored := seal.open(await self._read([seal]))) is None:
            raise _not_found("Response", status=404)
        return stored

    async def forget(self, response_id: str) -> None:
        secrets = {TURN: response_id, RESPONSE: response_id, ITEMS: item_secret(response_id)}
        with _refusing():
            if not await self._shelves.delete([self._seal(s, k).name for k, s in secrets.items()]):
                raise _not_found("Response", status=404)

    def _conversation(self, last_id: str, found: dict[str, bytes]) -> tuple[list[Json], int]:
        """The items up to the end of that response, and the bytes that they take on the shelf."""
        turns, size, next_id = [], 0, last_id
        while next_id:
            seal = self._seal(next_id, TURN)
            if (turn := seal.open(found)) is None:
                what = f"Previous response with id '{last_id}'"
                raise _not_found(
                    what, param="previous_response_id", code="previous_response_not_found"
                )
            next_id, items = orjson.loads(turn)
            turns.append(items)
            size += size_of(found[seal.name])
        return [item for items in reversed(turns) for item in items], size

    async def _read(self, seals: list[Seal]) -> dict[str, bytes]:
        with _refusing():
            return await self._shelves.read([seal.name for seal in seals], MAX_HISTORY_BYTES)

    def _seal(self, secret: str, kind: str) -> Seal:
        return Seal(secret, self._scope, kind)


def _is_reference(item: Any) -> bool:
    """A reference need not say that it is one."""
    if not isinstance(item, dict):
        return False
    if kind := item.get("type"):
        return bool(kind == "item_reference")
    return "id" in item and "role" not in item


def _id_in(reference: Json, at: int) -> str:
    item_id = reference.get("id")
    if isinstance(item_id, str) and len(item_id) <= MAX_ID_LENGTH:
        return item_id
    param = f"input.{at}.id"
    raise RequestError(f"{param}: must be the id of an item of a stored response", param=param)


def _secret_in(item_id: str) -> str:
    return item_id.partition("_")[2][:ITEM_SECRET_LENGTH]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except TooLargeError:
        raise _too_large() from None
    except UnavailableError:
        message = "Stored responses cannot be reached. Try again, or send the whole conversation."
        raise RequestError(message, status=503, retry_after=1) from None


def _too_large() -> RequestError:
    message = f"The stored items that this refers to are over {MAX_HISTORY_BYTES >> 20} MiB."
    return RequestError(message, param="input", status=413)


def _not_found(what: str, **details: Any) -> RequestError:
    return RequestError(
        f"{what} not found. It, or an earlier part of its conversation, was not stored for this "
        "key, or has expired or been deleted. Send the whole conversation in `input`.",
        **details,
    )
