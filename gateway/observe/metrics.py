"""`/metrics`. Every label's values come from the configuration or from a fixed list."""

import asyncio
import itertools
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.backends.fleet import Fleet
from gateway.backends.local.model import State
from gateway.backends.worker.driver import TIERS
from gateway.observe.output import Output
from gateway.observe.record import Record
from gateway.request.budget import Budget
from gateway.routing.dispatcher import Dispatcher
from gateway.state.redis_link import RedisLink

WAIT_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
GAP_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
WORKER_COUNTERS = {
    "precomputed": ("precomputed_tokens", "Tokens computed while idle, ahead of the next turn"),
    "drafted": ("drafted_tokens", "Tokens guessed from a conversation's own text"),
    "accepted": ("accepted_draft_tokens", "Guesses that were right"),
    "pauses": ("pauses", "Running requests paused for lack of pool space"),
    "seconds_busy": ("worker_busy_seconds", "Time that the decode thread had work"),
    "seconds_computing": ("worker_llama_seconds", "The part of that time spent inside llama.cpp"),
}


class Metrics:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, redis: RedisLink | None) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._fleet = fleet
        self._registry = registry = CollectorRegistry()
        registry.register(_State(fleet, dispatcher, redis))
        ProcessCollector(namespace="warmslot", registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"warmslot_{name}", meaning, labels, registry=registry)

        def histogram(
            name: str, meaning: str, buckets: tuple[float, ...], *labels: str
        ) -> Histogram:
            return Histogram(
                f"warmslot_{name}", meaning, labels, buckets=buckets, registry=registry
            )

        who = ("model", "backend", "key")
        self._requests = counter("requests", "Finished requests", *who, "status")
        self._prompt = counter("prompt_tokens", "Prompt tokens asked for", *who)
        self._cached = counter("cached_tokens", "Prompt tokens not computed", *who, "tier")
        self._generated = counter("generated_tokens", "Reply tokens", *who)
        self._saved = counter("saved_seconds", "Prefill time that the cache saved", *who)
        self._predicted = counter(
            "predicted_cached_tokens", "Cached tokens expected", "model", "backend"
        )
        why = ("model", "key", "cause", "reason")
        self._misses = counter("misses", "Requests, by why their tokens were computed", *why)
        self._computed = counter("computed_tokens", "Prompt tokens computed, by cause", *why)
        self._lost = counter("lost_seconds", "Time spent computing tokens again", *why)
        self._rewrites = counter("rewrites", "Changes made to a model's input", "model", "rewrite")
        self._dropped = counter("dropped_messages", "Old messages trimmed away", "model")
        self._queue_wait = histogram(
            "queue_wait_seconds", "Wait for a backend", WAIT_BUCKETS, "model"
        )
        self._first_token = histogram(
            "first_token_seconds", "Time to the first token", WAIT_BUCKETS, "model"
        )
        self.observe_gap = histogram(
            "token_gap_seconds", "Pauses within streams", GAP_BUCKETS
        ).observe

    def watch_own(self, budget: Budget, outputs: Mapping[str, Output]) -> None:
        self._registry.register(_Own(budget, outputs))

    def count(self, record: Record) -> None:
        who = (record.model, record.backend, record.key)
        self._requests.labels(*who, record.status).inc()
        for rewrite in record.rewrites:
            self._rewrites.labels(record.model, rewrite).inc()
        if record.dropped_messages:
            self._dropped.labels(record.model).inc(record.dropped_messages)
        if record.queue_seconds is not None:
            self._queue_wait.labels(record.model).observe(record.queue_seconds)
        if record.first_token_seconds is not None:
            self._first_token.labels(record.model).observe(record.first_token_seconds)
        if record.cause is None:
            return
        self._prompt.labels(*who).inc(record.prompt_tokens)
        # A cold request counts as zero, so that the hit rate exists from the first request on.
        for tier, tokens in (record.reused or {"pool": 0}).items():
            self._cached.labels(*who, tier).inc(tokens)
        self._generated.labels(*who).inc(record.generated_tokens)
        self._saved.labels(*who).inc(record.saved_seconds)
        self._predicted.labels(record.model, record.backend).inc(record.predicted_tokens)
        why = (record.model, record.key, record.cause, record.reason or "")
        self._misses.labels(*why).inc()
        self._computed.labels(*why).inc(record.computed_tokens)
        self._lost.labels(*why).inc(record.lost_seconds)

    async def exposition(self) -> bytes:
        up = (backend for backend in self._fleet.backends if backend.is_up)
        await asyncio.gather(*(backend.driver.refresh_statistics() for backend in up))
        return generate_latest(self._registry)


class _Own(Collector):
    def __init__(self, budget: Budget, outputs: Mapping[str, Output]) -> None:
        self._budget = budget
        self._outputs = outputs

    def collect(self) -> Iterator[Metric]:
        held = self._budget.held
        yield GaugeMetricFamily("warmslot_request_bytes", "Memory charged to requests", held)
        dropped = CounterMetricFamily(
            "warmslot_dropped_log_lines", "Lines that nobody read in time", labels=["stream"]
        )
        for name, output in self._outputs.items():
            dropped.add_metric([name], output.dropped)
        yield dropped


class _State(Collector):
    """What is read at the moment of a scrape."""

    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, redis: RedisLink | None) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._redis = redis

    def collect(self) -> Iterator[Metric]:
        queued = len(self._dispatcher.queue)
        yield GaugeMetricFamily("warmslot_queued_requests", "Requests waiting", queued)
        tasks = len(asyncio.all_tasks())
        yield GaugeMetricFamily("warmslot_tasks", "Tasks on the gateway's event loop", tasks)
        if self._redis:
            yield GaugeMetricFamily("warmslot_redis_up", "Whether Redis answers", self._redis.is_up)
        yield from self._backends()
        reports = ((backend.name, backend.driver.statistics) for backend in self._fleet.backends)
        yield from self._workers({name: figures for name, figures in reports if figures})

    def _backends(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("warmslot_backend_up", "Whether it answers", labels=["backend"])
        active = GaugeMetricFamily(
            "warmslot_active_requests", "Requests in flight", labels=["backend"]
        )
        slots = GaugeMetricFamily("warmslot_slots", "Requests that fit at once", labels=["backend"])
        for endpoint in self._fleet.endpoints:
            up.add_metric([endpoint.name], endpoint.problem is None)
            active.add_metric([endpoint.name], sum(b.load.active for b in endpoint.backends))
            slots.add_metric([endpoint.name], sum(b.profile.slots for b in endpoint.backends))
        restarts = CounterMetricFamily("warmslot_worker_restarts", "Restarts", labels=["backend"])
        for name, supervisor in self._fleet.supervisors.items():
            restarts.add_metric([name], supervisor.restarts)
        states = GaugeMetricFamily(
            "warmslot_model_state", "Where it is 1", labels=["model", "state"]
        )
        loads = CounterMetricFamily("warmslot_model_loads", "Times loaded", labels=["model"])
        for name, model in self._fleet.models.items():
            for state in get_args(State):
                states.add_metric([name, state], model.state == state)
            loads.add_metric([name], model.loads)
        yield from (up, active, slots, restarts, states, loads)

    def _workers(self, workers: dict[str, dict[str, float]]) -> Iterator[Metric]:
        labels = ["backend", "tier"]
        by_tier: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            "bytes": GaugeMetricFamily("warmslot_tier_bytes", "KV bytes held", labels=labels),
            "budget": GaugeMetricFamily(
                "warmslot_tier_budget_bytes", "The most allowed", labels=labels
            ),
            "evictions": CounterMetricFamily(
                "warmslot_tier_evictions", "Slots or blocks evicted", labels=labels
            ),
        }
        for statistic, family in by_tier.items():
            for worker, tier in itertools.product(workers, TIERS):
                family.add_metric([worker, tier], workers[worker].get(f"{tier}_{statistic}", 0))
            yield family
        for statistic, (name, meaning) in WORKER_COUNTERS.items():
            counter = CounterMetricFamily(f"warmslot_{name}", meaning, labels=["backend"])
            for worker, figures in workers.items():
                counter.add_metric([worker], figures[statistic])
            yield counter
