"""Checks the cache on a tiny model of every architecture that llama-server can chat with.

A conversation returns from the pool, from RAM, and from disk after a restart. Each time it must be
mostly cached, and get the log-probabilities that llama-server computes with no cache.
"""

import argparse
import json
import multiprocessing
import random
import string
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench import architecture_models, servers, tools
from engine.protocol.errors import Json, RequestError
from engine.protocol.settings import WorkerSettings
from engine.scheduler.job import Job
from engine.scheduler.reports import Piece, Report
from engine.worker.loading import load
from engine.worker.submission import Submitter
from engine.worker.worker import Worker

PLACES = ("pool", "ram", "disk")
LEAST_REUSED = 0.9
TOLERANCE = 0.005
CONTEXT = 1024
TIER_BYTES = 2**29
OPTIONS = {
    "max_tokens": 4,
    "temperature": 0,
    "ignore_eos": True,
    "logprobs": True,
    "top_logprobs": 5,
}

Logprobs = list[dict[int, float]]
"""Of the likeliest tokens at each step of a reply, the chosen one first."""


class Reference(NamedTuple):
    """Two turns of a chat, and llama-server's cold answer to the second."""

    context: int
    first: list[Json]
    second: list[Json]
    answer: Logprobs
    signal: float
    """How far the answer moves if the chat begins otherwise, which is what a wrong cache does."""


class Return(NamedTuple):
    reused: float
    """The share of the first turn's prompt that came from the place under test."""
    error: float

    @property
    def passes(self) -> bool:
        return self.reused >= LEAST_REUSED and self.error < TOLERANCE


def ask_llama_server(model: Path, program: Path, *more: object) -> Reference | None:
    """None if it cannot chat with this model."""
    flags = ("--ctx-size", CONTEXT, "--parallel", 1, "--threads", 1, "--no-warmup", *more)
    try:
        with servers.llama_server(model, *flags, program=program) as server:
            trained = json.loads(server.get("/v1/models"))["data"][0]["meta"]["n_ctx_train"]
            context = min(CONTEXT, trained)
            length = context // 6
            first = [_message("system", 1, length), _message("user", 2, length)]
            reply = {"role": "assistant", "content": _chat(server, first)[0]}
            second = [*first, reply, _message("user", 3, 20)]
            answer = _chat(server, second)[1]
            other = _chat(server, [_message("system", 4, length), *second[1:]])[1]
    except (RuntimeError, OSError):
        return None
    return Reference(context, first, second, answer, _gap(answer, other))


def ask_engine(model: Path, reference: Reference) -> dict[str, Return]:
    returns = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = WorkerSettings(
            model=model,
            name=model.stem,
            cache_dir=Path(folder),
            ctx=reference.context,
            kv_tokens=2 * reference.context,
            slots=4,
            threads=1,
            spare_memory=2**32,
            cache_ram=TIER_BYTES,
            cache_disk=TIER_BYTES,
        )

        def second_turn(worker: Worker, place: str) -> Return:
            job, answer = _answer(worker, reference.second, scope=place)
            reused = min(1, job.stats.reused[place] / len(opening.prompt))
            return Return(reused, _gap(reference.answer, answer))

        with _running(settings) as worker:
            for place in PLACES:
                opening, _ = _answer(worker, reference.first, scope=place)
                if place == "ram":
                    for slot in worker.pool.slots:
                        worker.loop.core.scheduler.cache.evict(slot)
                if place != "disk":
                    returns[place] = second_turn(worker, place)
        with _running(settings) as worker:
            returns["disk"] = second_turn(worker, "disk")
    return returns


@contextmanager
def _running(settings: WorkerSettings) -> Iterator[Worker]:
    loaded = load(settings)
    worker = Worker(loaded, lambda _: None)
    yield worker
    worker.loop.stop()
    worker.loop.run()
    worker.loop.core.context.close()
    loaded.model.close()


def _answer(worker: Worker, messages: list[Json], scope: str) -> tuple[Job, Logprobs]:
    answer: Logprobs = []

    def receive(_: Job, report: Report) -> None:
        if isinstance(report, RequestError):
            raise report
        if isinstance(report, Piece) and report.logprobs:
            answer.append(
                {report.token: report.logprobs.logprob} | dict(report.logprobs.alternatives)
            )

    [task] = Submitter(worker).for_chat({"messages": messages} | OPTIONS, scope).tasks
    worker.loop.core.add(task._replace(report=receive))
    while worker.loop.core.scheduler.is_busy:
        worker.loop.core.step()
    return task.job, answer


def _chat(server: servers.Server, messages: list[Json]) -> tuple[str, Logprobs]:
    body = json.dumps({"messages": messages, "cache_prompt": False} | OPTIONS).encode()
    with urllib.request.urlopen(f"{server.url}/v1/chat/completions", body, 120) as response:
        [choice] = json.load(response)["choices"]
    steps = ([step, *step["top_logprobs"]] for step in choice["logprobs"]["content"])
    return choice["message"]["content"], [{t["id"]: t["logprob"] for t in step} for step in steps]


def _message(role: str, seed: int, length: int) -> Json:
    letters = random.Random(seed).choices(string.ascii_lowercase, k=length)
    return {"role": role, "content": "".join(letters)}


def _gap(expected: Logprobs, found: Logprobs) -> float:
    """The largest difference, up to where a near tie sends the two replies apart."""
    gaps = []
    for theirs, ours in zip(expected, found, strict=True):
        gaps += [abs(logprob - ours.get(t, min(ours.values()))) for t, logprob in theirs.items()]
        if next(iter(theirs)) != next(iter(ours)):
            break
    return max(gaps)


def _check(model: Path, reference: Reference) -> tuple[bool, str]:
    """In a process of its own, since llama.cpp aborts on what it does not support."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        outcome = process.submit(ask_engine, model, reference)
    if error := outcome.exception():
        return False, repr(error)
    returns = outcome.result().values()
    cells = [f"{one.reused:6.0%} {one.error:7.4f}" for one in returns]
    return all(one.passes for one in returns), " ".join([*cells, f"{reference.signal:7.4f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regex", nargs="?", default=".", help="only these architectures")
    pattern, program = parser.parse_args().regex, tools.matching_llama_server()
    multiprocessing.set_forkserver_preload(["engine.worker.submission", "bench.servers", "gguf"])
    checked, failed = 0, []
    print(f"{'':24}", *(f"{place:>6} {'error':>7}" for place in PLACES), " signal")
    with tempfile.TemporaryDirectory() as folder:
        for model in architecture_models.write(Path(folder), pattern):
            print(f"{model.stem:24}", end=" ", flush=True)
            if not (reference := ask_llama_server(model, program)):
                print("llama-server cannot chat with it")
                continue
            checked += 1
            passes, row = _check(model, reference)
            # llama-server's answer is wrong if it gives another one token by token.
            stepwise = None if passes else ask_llama_server(model, program, "--ubatch-size", 1)
            if stepwise and _gap(stepwise.answer, reference.answer) >= TOLERANCE:
                passes, row = _check(model, stepwise)
                row += "  against --ubatch-size 1, since llama-server differs from itself"
            print(row + "  FAILED" * (not passes))
            failed += [] if passes else [model.stem]
    print(f"{checked - len(failed)} of {checked} models pass.", *failed)
    sys.exit(bool(failed) or not checked)


if __name__ == "__main__":
    main()
