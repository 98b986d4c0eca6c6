"""A worker picks its own slots and keeps scopes apart itself. We only follow what it holds."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager, suppress
from urllib.parse import quote

import orjson
from aiohttp import ClientResponse

from engine.protocol.admission import Demand, fit_together
from engine.protocol.blocks import unpack
from engine.protocol.errors import Json, RequestError
from engine.protocol.events import CacheEvent
from engine.protocol.machine import size_in_words
from engine.protocol.web import USER_HEADER
from gateway.auth.keys import digest
from gateway.backends.attempt import Attempt, Candidate
from gateway.backends.backend import Backend
from gateway.backends.client import BackendError
from gateway.backends.driver import Driver, Surroundings
from gateway.backends.load import ASSUMED_SPEED
from gateway.backends.tokenizers import WorkerTokenizer
from gateway.request.calls import AUDIO, Call
from gateway.request.template_rules import try_template

TIERS = ("pool", "ram", "disk")
# Once a worker has this much prefill ahead, long prompts stay in the queue, where order is fair.
FULL_BACKLOG_SECONDS = 1.0
SHORT_PROMPT_SECONDS = 0.25
STATISTICS_SECONDS = 0.5
LONGEST_USER_HEADER = 1024


class WorkerDriver(Driver):
    can_be_deterministic = trims_prompts = reports_blocks = shares_running_prompts = True

    def __init__(self, backend: Backend, surroundings: Surroundings) -> None:
        super().__init__(backend, surroundings)
        self.tokenizer = WorkerTokenizer(backend.client)
        self._props: Json = backend.profile.props["warmslot"]
        self._disk_owner = f"disk/{disk}" if (disk := self._props.get("disk")) else None
        limit = backend.profile.props["default_generation_settings"]["params"].get("max_tokens", -1)
        self._usual_reply_limit: int = limit if limit > 0 else backend.profile.context
        self._feed: asyncio.Task[None] | None = None

    async def probe(self) -> None:
        await super().probe()
        if "completion" in self.backend.capabilities:
            self.template_rules = await try_template(self.backend.post, self.backend.profile.props)

    def keep_watching(self, on_lost: Callable[[], None]) -> None:
        if "completion" in self.backend.capabilities and (not self._feed or self._feed.done()):
            self._feed = asyncio.create_task(self._follow_cache(on_lost))

    def stop_watching(self) -> None:
        if self._feed:
            self._feed.cancel()

    def can_serve(self, call: Call) -> bool:
        is_text = call.path not in AUDIO and not call.has_media
        return is_text and call.task in self.backend.capabilities

    def owners(self) -> list[str]:
        return [self.backend.owner, *filter(None, [self._disk_owner])]

    def fits_pool(self, candidate: Candidate, running: Collection[Attempt]) -> bool:
        """What does not fit would wait inside the worker, which knows nothing of fair shares."""
        everyone = [candidate, *(attempt.candidate for attempt in running)]
        pool, usual = self._props.get("kv_tokens"), self._usual_reply_limit
        # A request's prompts take turns in the worker, so they need not all fit at once.
        demands = [
            Demand(one.cells // one.ticket.call.prompts, one.ticket.call.reply_limit or usual)
            for one in everyone
        ]
        return pool is None or fit_together(demands, pool)

    def is_backlogged(self, candidate: Candidate) -> bool:
        load = self.backend.load
        is_long = candidate.to_compute > SHORT_PROMPT_SECONDS * (
            load.measured_speed or ASSUMED_SPEED
        )
        is_full = load.prefilling >= 2 and load.backlog(time.monotonic()) >= FULL_BACKLOG_SECONDS
        return is_long and is_full

    def send(
        self, attempt: Attempt, headers: dict[str, str] | None = None, fields: Json | None = None
    ) -> AbstractAsyncContextManager[ClientResponse]:
        name = quote(attempt.ticket.user.name, safe="")
        user = {USER_HEADER: name if len(name) <= LONGEST_USER_HEADER else digest(name)}
        return super().send(attempt, (headers or {}) | user, fields)

    def summary(self) -> str:
        ours, context, slots = self._props, self.backend.profile.context, self.backend.profile.slots
        if not (pool := ours.get("kv_tokens")):
            work = "reranking pairs" if "rerank" in self.backend.capabilities else "embedding texts"
            return f"on {ours['device']}, {work} of up to {context:,} tokens"
        lines = [
            f"on {ours['device']}",
            f"Any one conversation may use {context:,} tokens. Up to {slots} run at once in a "
            f"shared pool of {pool:,} tokens ({size_in_words(ours['kv_bytes'])}),",
            f"which fits {pool // context} at full length. A shared prefix counts once.",
            *filter(None, [ours.get("template")]),
        ]
        if context > (trained := ours["trained_context"]):
            lines.append(
                f"Warning: the model was trained on {trained:,} tokens, and may talk nonsense past "
                "them."
            )
        if (problem := ours.get("alignment_problem")) and ours["device"].startswith("CPU"):
            lines.append(f"Prompts are up to a sixth slower, with buffers not aligned: {problem}.")
        return "\n  ".join(lines)

    def tuning(self) -> str:
        return "It is a Warmslot worker, with nothing to tune."

    def reused_by_tier(self, attempt: Attempt) -> dict[str, int]:
        usage = attempt.outcome.usage
        tiers, left = {}, usage.cached
        for tier in TIERS:
            tiers[tier] = min(left, usage.tiers[tier])
            left -= tiers[tier]
        tiers["pool"] += left
        return {tier: tokens for tier, tokens in tiers.items() if tokens}

    async def refresh_statistics(self) -> None:
        """A worker answers from its HTTP thread. One that is slow anyway keeps its last figures."""
        with suppress(BackendError, RequestError, TimeoutError):
            async with asyncio.timeout(STATISTICS_SECONDS):
                self.statistics = await self.backend.get("/statistics")

    async def describe_cache(self, running: Collection[Attempt]) -> Json:
        _, slots = await asyncio.gather(self.refresh_statistics(), self.backend.slots())
        return {
            "slots": [
                {"is_busy": s["is_processing"], "tokens": s["n_prompt_tokens"]} for s in slots
            ],
            "tiers": [
                {"tier": tier, "bytes": self.statistics[f"{tier}_bytes"], "budget": budget}
                for tier in TIERS
                if (budget := self.statistics.get(f"{tier}_budget"))
            ],
        }

    async def _follow_cache(self, on_lost: Callable[[], None]) -> None:
        with suppress(BackendError):
            async with self.backend.client.open("GET", "/cache/events") as response:
                async for line in response.content:
                    place, change, blocks = orjson.loads(line)
                    owner = self._disk_owner if place == "disk" else None
                    self.index.change(
                        owner or self.backend.owner, CacheEvent(place, change, unpack(blocks))
                    )
                    if len(line) > 2**14:
                        await asyncio.sleep(0)  # a large disk tier must not hold up the streams
        on_lost()
