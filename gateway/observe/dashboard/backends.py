"""The map of backends and their slots."""

import asyncio
import itertools

from engine.protocol.blocks import BLOCK_TOKENS
from engine.protocol.errors import Json
from gateway.backends.backend import Backend
from gateway.backends.endpoint import Endpoint
from gateway.backends.fleet import Fleet
from gateway.http.inspection import slots_of
from gateway.observe.metrics import TIERS, refresh_statistics
from gateway.routing.router import Router
from gateway.state.index import Index


class BackendMap:
    def __init__(self, fleet: Fleet, index: Index, siting: Router) -> None:
        self._fleet = fleet
        self._index = index
        self._siting = siting

    async def describe(self) -> list[Json]:
        await refresh_statistics(self._fleet)
        described = await asyncio.gather(*map(self._endpoint, self._fleet.endpoints))
        return list(itertools.chain.from_iterable(described))

    async def _endpoint(self, endpoint: Endpoint) -> list[Json]:
        state = {"name": endpoint.name, "problem": endpoint.problem}
        return [state | await self._backend(backend) for backend in endpoint.backends] or [state]

    async def _backend(self, backend: Backend) -> Json:
        profile = backend.profile
        about = {"kind": profile.kind, "model": profile.model, "team": backend.team}
        about["advice"] = backend.driver.advice()
        if not backend.is_up:
            return about
        holds = await _worker(backend) if profile.kind == "worker" else self._upstream(backend)
        return about | holds | {"context": profile.context, "speed": backend.load.measured_speed}

    def _upstream(self, backend: Backend) -> Json:
        """From what the gateway sent there, since asking for `/slots` wakes a sleeping server."""
        places = self._index.owners.get(backend.owner, {})
        numbers = range(backend.profile.slots)
        flights = [flight for flight in self._siting.flights if flight.backend is backend]
        busy = {flight.slot: flight for flight in flights if flight.slot is not None}
        # Where the server picks the slot, only the number of busy ones is known.
        unnamed = (flight for flight in flights if flight.slot is None)
        busy |= dict(zip([n for n in numbers if n not in busy], unnamed, strict=False))

        def slot(number: int) -> Json:
            if flight := busy.get(number):
                return {"is_busy": True, "tokens": flight.fingerprint.tokens}
            blocks = places.get(f"slot:{number}", ())
            return {"is_busy": False, "tokens": len(blocks) * BLOCK_TOKENS}

        return {"slots": [*map(slot, numbers)]}


async def _worker(backend: Backend) -> Json:
    figures = backend.statistics
    return {
        "slots": [
            {"is_busy": slot["is_processing"], "tokens": slot["n_prompt_tokens"]}
            for slot in await slots_of(backend)
        ],
        "tiers": [
            {"tier": tier, "bytes": figures[f"{tier}_bytes"], "budget": budget}
            for tier in TIERS
            if (budget := figures.get(f"{tier}_budget"))
        ],
    }
