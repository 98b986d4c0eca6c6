"""The real engine in this process, stepped by hand, and a cold run to check it against."""

from dataclasses import dataclass, field

import numpy as np

from engine.protocol.errors import RequestError
from engine.protocol.settings import WorkerSettings
from engine.protocol.tokens import Run
from engine.sampling.sampler import log_softmax
from engine.scheduler.reports import Finished, Piece
from engine.worker.loading import load
from engine.worker.submission import Submitter
from engine.worker.worker import Worker
from tests.support.tiny_models import LETTERS, TOKENS

MIB = 2**20
FIRST_LETTER = len(TOKENS) - len(LETTERS)
TURN_END = TOKENS.index("<|im_end|>")


def letters(random, count):
    return [random.randrange(FIRST_LETTER, len(TOKENS)) for _ in range(count)]


@dataclass
class Request:
    job: object
    pieces: list = field(default_factory=list)
    finished: Finished | None = None
    error: RequestError | None = None
    is_cancelled: bool = False

    @property
    def usage(self):
        return self.job.stats

    @property
    def tokens(self):
        return [*self.job.prompt.tolist(), *(piece.token for piece in self.pieces)]

    def receive(self, _, report):
        if isinstance(report, Piece):
            self.pieces.append(report)
        elif isinstance(report, Finished):
            self.finished = report
        elif isinstance(report, RequestError):
            self.error = report


class Rig:
    def __init__(self, model, cache_dir, **overrides):
        defaults = {"ctx": 2048, "kv_tokens": 4096, "slots": 8, "cache_ram": 0, "cache_disk": 0}
        settings = WorkerSettings(
            model=model,
            name="tiny",
            cache_dir=cache_dir,
            threads=1,
            **defaults | {"spare_memory": 4096 * MIB} | overrides,
        )
        self.events = []
        self.is_open = True
        self.loaded = load(settings)
        self.worker = Worker(self.loaded, self.events.append)
        self.submitter = Submitter(self.worker)
        self.core = self.worker.loop.core
        self.pool = self.worker.pool
        self.stores = {store.name: store for store in self.worker.tiers.stores}

    def submit(self, prompt, scope="", *, pins_slot="", **fields):
        body = {"prompt": prompt, "n_predict": 4, "temperature": 0, "ignore_eos": True} | fields
        submission = self.submitter.for_completion(body, scope)
        (task,) = (submission.pinning_its_slot(str(pins_slot)) if pins_slot else submission).tasks
        request = Request(task.job)
        self.core.add(task._replace(report=request.receive))
        return request

    def cancel(self, request):
        request.is_cancelled = True
        self.core.cancel(request.job)

    def run(self, prompt, scope="", **fields):
        request = self.submit(prompt, scope, **fields)
        self.drain()
        assert request.finished, request.error
        return request

    def run_in_loop(self, body):
        """Through the decode loop, which a deterministic request needs. This closes the rig."""
        (task,) = self.submitter.for_completion(body | {"ignore_eos": True}, "").tasks
        request = Request(task.job)

        def receive(job, report):
            request.receive(job, report)
            if request.finished or request.error:
                self.worker.loop.stop()

        self.worker.loop.submit([task._replace(report=receive)])
        self.is_open = False
        self.worker.loop.run()
        self.core.context.close()
        assert request.finished, request.error
        return request

    def drain(self):
        for _ in range(20_000):
            if not self.core.scheduler.is_busy:
                return
            self.core.step()
        raise AssertionError("the engine makes no progress")

    def rest(self):
        """A quiet spell, until all is written."""
        for _ in self.core.save_idle_slots():
            pass

    def evict_all(self):
        for slot in self.pool.slots:
            self.core.scheduler.cache.evict(slot)
        self.drain()

    def close(self):
        """As at shutdown, which saves the cache."""
        if self.is_open:
            self.is_open = False
            self.worker.loop.stop()
            self.worker.loop.run()
            self.core.context.close()

    def worst_error(self, request):
        """The largest gap between the request's log-probabilities and those of a fresh context."""
        if not request.pieces:
            return 0.0
        tokens, replies = np.array(request.tokens[:-1], np.int32), len(request.pieces)
        cold = self.worker.context(cells=len(tokens) + 64, sequences=1, batch=len(tokens) + 64)
        cold.use_adapters(self.worker.adapters.weights(request.job.adapters))
        rows = [log_softmax(row) for row in cold.decode([Run(0, 0, tokens, replies)])]
        cold.close()
        return max(
            abs(row[token] - logprob)
            for row, piece in zip(rows, request.pieces, strict=True)
            for token, logprob in piece.logprobs.alternatives
        )
