"""The routes that generate text: submit the jobs, and relay their reports to the client."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import partial

from aiohttp import web

from engine.core import Task
from engine.protocol.drain import Drain
from engine.protocol.errors import Json, RequestError
from engine.protocol.settings import PIN_HEADER, SCOPE_HEADER
from engine.protocol.web import event, json_response, read_json
from engine.scheduler.job import Job
from engine.scheduler.reports import Finished, Piece, Progress, Report
from engine.server.mailbox import Mailbox
from engine.server.shapes.base import Shape
from engine.server.shapes.native import NativeShape
from engine.server.shapes.openai import ChatShape, TextShape
from engine.worker.loop import MAX_BACKGROUND_JOBS
from engine.worker.submission import Submission, Submitter
from engine.worker.worker import Worker

# Each write wakes three processes that compete with decoding for cores, so tokens that come faster
# than anyone can see are sent together.
FRAME_SECONDS = 1 / 30

Reports = list[tuple[Job, Progress | Piece | Finished]]


class Generation:
    def __init__(self, worker: Worker, submitter: Submitter, requests: Drain) -> None:
        self._requests = requests
        self._worker = worker
        self._submitter = submitter
        self._replying = 0
        self._look_aheads = deque[Callable[[], None]](maxlen=MAX_BACKGROUND_JOBS)

    def routes(self) -> list[web.RouteDef]:
        submitter = self._submitter
        return [
            web.post("/v1/chat/completions", partial(self._answer, submitter.for_chat, ChatShape)),
            web.post("/v1/completions", partial(self._answer, submitter.for_completion, TextShape)),
            web.post("/completion", partial(self._answer, submitter.for_completion, NativeShape)),
            web.post("/infill", partial(self._answer, submitter.for_infill, NativeShape)),
        ]

    async def _answer(
        self, submit: Callable[[Json, str], Submission], kind: type[Shape], request: web.Request
    ) -> web.StreamResponse:
        settings = self._worker.loaded.settings
        body = settings.completed(await read_json(request))
        scope = request.headers.get(SCOPE_HEADER, "")
        submission = await asyncio.to_thread(submit, body, scope)
        if PIN_HEADER in request.headers:
            submission = submission.pinning_its_slot()
        shape = kind(submission, settings.name, self._submitter.vocabulary)
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            async with self._requests.request(), aclosing(self._run(shape)) as batches:
                if submission.options.stream:
                    await stream.prepare(request)
                async for reports in batches:
                    chunks: list[Json] = []
                    for job, report in reports:
                        shape.collect(job, report)
                        chunks += shape.chunks(job, report) if stream.prepared else ()
                    if chunks:
                        ending = shape.terminator if shape.is_complete else b""
                        await stream.write(b"".join(map(event, chunks)) + ending)
        except RequestError as error:
            if not stream.prepared:
                raise
            await stream.write(event(error.body()))
        except ConnectionError:
            return stream  # the reader left, and a write noticed before the handler was cancelled
        if isinstance(shape, ChatShape) and shape.is_complete:
            self._look_aheads.append(partial(self._prepare_next_turn, shape, body, scope))
        if self._look_aheads and not self._replying:
            asyncio.get_running_loop().run_in_executor(None, self._look_ahead)
        return stream if stream.prepared else json_response(shape.whole())

    async def _run(self, shape: Shape) -> AsyncGenerator[Reports, None]:
        mailbox = Mailbox[tuple[Job, Report]]()
        wants_progress = shape.options.return_progress
        can_wait = FRAME_SECONDS if shape.options.stream else math.inf

        def post(job: Job, report: Report) -> None:
            if isinstance(report, Piece):
                mailbox.post((job, report), can_wait=can_wait if job.stats.generated > 1 else 0)
            elif wants_progress or not isinstance(report, Progress):
                mailbox.post((job, report))

        self._worker.loop.submit([task._replace(report=post) for task in shape.tasks])
        self._replying += 1
        try:
            while not shape.is_complete:
                reports: Reports = []
                for job, report in await mailbox.take_all():
                    if isinstance(report, RequestError):
                        raise report
                    reports.append((job, report))
                yield reports
        finally:
            self._replying -= 1
            if not shape.is_complete:
                self._worker.loop.cancel(shape.jobs)

    def _look_ahead(self) -> None:
        """Only while no reply is running, since it competes with the decode thread."""
        with suppress(IndexError):
            while not self._replying:
                self._look_aheads.popleft()()

    def _prepare_next_turn(self, shape: ChatShape, body: Json, scope: str) -> None:
        job = shape.jobs[0]
        if job.max_tokens and job.may_reuse and not (job.is_deterministic or job.stats.truncated):
            ahead = self._submitter.next_turn(body, shape.turn, shape.message(job), job, scope)
            if ahead:
                self._worker.loop.submit([Task(ahead)])
