"""The routes that generate text: submit the jobs, and relay their reports to the client."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

import orjson
from aiohttp import web

from engine.chat import Turn
from engine.chat.weights import parsed_bytes
from engine.core import Task
from engine.protocol.drain import Drain
from engine.protocol.errors import Json, RequestError
from engine.protocol.settings import PIN_HEADER, SCOPE_HEADER
from engine.protocol.web import event, read_json
from engine.scheduler.job import Job
from engine.scheduler.reports import Finished, Piece, Progress, Report
from engine.server.helpers import Helpers, user_of
from engine.server.look_aheads import LookAheads
from engine.server.mailbox import Mailbox
from engine.server.shapes.base import Shape
from engine.server.shapes.native import NativeShape
from engine.server.shapes.openai import ChatShape, TextShape
from engine.server.writing import PART_BYTES, Pace, respond
from engine.worker.submission import Submission, Submitter
from engine.worker.worker import Worker

# Each write wakes three processes that compete with decoding for cores, so tokens that come faster
# than anyone can see are sent together.
FRAME_SECONDS = 1 / 30
UNSTREAMED_SECONDS = 1.0  # so that an answer that outgrows its limit is noticed

Reports = list[tuple[Job, Progress | Piece | Finished]]


class Generation:
    def __init__(
        self, worker: Worker, submitter: Submitter, helpers: Helpers, requests: Drain
    ) -> None:
        self._requests = requests
        self._worker = worker
        self._submitter = submitter
        self._helpers = helpers
        self._look_aheads = LookAheads()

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
        user = user_of(request)
        submission = await self._helpers.run(
            request, lambda: submit(body, scope).on_behalf_of(user)
        )
        if PIN_HEADER in request.headers:
            submission = submission.pinning_its_slot(request.headers[PIN_HEADER])
        shape = kind(submission, settings.name, self._submitter.vocabulary)
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        pace = Pace(lambda: bool(self._helpers.replying))
        try:
            async with self._requests.request(), aclosing(self._run(shape)) as batches:
                if submission.options.stream:
                    await stream.prepare(request)
                async for reports in batches:
                    await _relay(reports, shape, stream, pace)
                self._note_next_turn(shape, body, scope)
                if not stream.prepared:
                    return await respond(request, shape.whole(), pace)
        except RequestError as error:
            if not stream.prepared:
                raise
            await stream.write(event(error.body()))
        except ConnectionError:
            pass  # the reader left, and a write noticed before the handler was cancelled
        finally:
            if self._look_aheads and not self._helpers.replying:
                asyncio.get_running_loop().run_in_executor(None, self._look_ahead)
        return stream

    async def _run(self, shape: Shape) -> AsyncGenerator[Reports, None]:
        mailbox = Mailbox[tuple[Job, Report]]()
        wants_progress = shape.options.return_progress
        can_wait = FRAME_SECONDS if shape.options.stream else UNSTREAMED_SECONDS

        def post(job: Job, report: Report) -> None:
            if isinstance(report, Piece):
                mailbox.post((job, report), can_wait=can_wait if job.stats.generated > 1 else 0)
            elif wants_progress or not isinstance(report, Progress):
                mailbox.post((job, report))

        self._worker.loop.submit([task._replace(report=post) for task in shape.tasks])
        try:
            with self._helpers.replying_to(shape.jobs[0].user):
                while not shape.is_complete:
                    reports: Reports = []
                    for job, report in await mailbox.take_all():
                        if isinstance(report, RequestError):
                            raise report
                        reports.append((job, report))
                    yield reports
        finally:
            if not shape.is_complete:
                self._worker.loop.cancel(shape.jobs)

    def _look_ahead(self) -> None:
        """Only while no reply is running, since it competes with the decode thread."""
        self._look_aheads.work_while(lambda: not self._helpers.replying)

    def _note_next_turn(self, shape: Shape, body: Json, scope: str) -> None:
        job = shape.jobs[0]
        if not isinstance(shape, ChatShape):
            return
        if job.max_tokens and job.may_reuse and not (job.is_deterministic or job.stats.truncated):
            work = partial(self._prepare_next_turn, body, shape.turn, shape.reader(job), job, scope)
            size = parsed_bytes(orjson.dumps(body)) + sys.getsizeof(shape.turn.prompt)
            self._look_aheads.add(work, size + 4 * job.tokens.nbytes)

    def _prepare_next_turn(
        self, body: Json, turn: Turn, read_reply: Callable[[], Json], job: Job, scope: str
    ) -> None:
        if ahead := self._submitter.next_turn(body, turn, read_reply(), job, scope):
            self._worker.loop.submit([Task(ahead)])


async def _relay(reports: Reports, shape: Shape, stream: web.StreamResponse, pace: Pace) -> None:
    part = bytearray()
    pace.restart()
    for job, report in reports:
        shape.collect(job, report)
        if stream.prepared:
            part += b"".join(map(event, shape.chunks(job, report)))
        if len(part) > PART_BYTES:
            await stream.write(part)
            part = bytearray()
        await pace.rest_if_due()
    if stream.prepared and (part := part + shape.terminator * shape.is_complete):
        await stream.write(part)
