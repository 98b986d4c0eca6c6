"""OpenAI's chat and text completions."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial, reduce

from engine.chat import Turn
from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import Json
from engine.protocol.logprobs import text_logprobs
from engine.scheduler.job import Job, JobStats
from engine.scheduler.reports import Finished, Logprobs, Piece, Progress
from engine.server.shapes.base import Shape, timings
from engine.worker.submission import Submission


class _OpenAi(Shape):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, submission: Submission, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(submission, model, vocabulary)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if self.options.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def _choices(self, job: Job, report: Progress | Piece | Finished) -> Iterator[Json]: ...

    @abstractmethod
    def _whole_choice(self, job: Job) -> Json: ...

    def chunks(self, job: Job, report: Progress | Piece | Finished) -> Iterator[Json]:
        extras: Json = {}
        if isinstance(report, Progress) and self.options.return_progress:
            extras = self._progress(job, report)
        elif isinstance(report, Piece) and self.options.timings_per_token:
            extras = {"timings": timings(job.stats)}
        chunks = [
            self._head | {"choices": [{"index": job.choice, "finish_reason": None} | choice]}
            for choice in self._choices(job, report)
        ]
        if chunks:
            chunks[-1] |= extras
        if self.is_complete and self.options.stream_options.include_usage:
            chunks.append(self._head | {"choices": []} | self._totals())
        elif self.is_complete:
            chunks[-1]["timings"] = self._totals()["timings"]
        return iter(chunks)

    def whole(self) -> Json:
        choices = ({"index": job.choice} | self._whole_choice(job) for job in self.jobs)
        return self._head | {"choices": choices} | self._totals()

    def _scored(self, pieces: list[Piece]) -> list[Logprobs]:
        """The token that ends a reply is no part of its text."""
        return super()._scored([p for p in pieces if p.token not in self._vocabulary.end_tokens])

    def _finish_reason(self, job: Job) -> str:
        return "length" if self.endings[job].ending == "limit" else "stop"

    def _totals(self) -> Json:
        """A prompt counts once, as the choice that computed most of it saw it."""
        n = self.options.n
        groups = (self.jobs[start : start + n] for start in range(0, len(self.jobs), n))
        usages = [max((job.stats for job in group), key=lambda u: u.computed) for group in groups]
        total = reduce(JobStats.plus, usages)
        generated = sum(job.stats.generated for job in self.jobs)
        usage = {
            "prompt_tokens": total.prompt,
            "completion_tokens": generated,
            "total_tokens": total.prompt + generated,
            "prompt_tokens_details": {"cached_tokens": total.cached},
        }
        return {"usage": usage, "timings": timings(total) | {"predicted_n": generated}}


class ChatShape(_OpenAi):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, submission: Submission, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(submission, model, vocabulary)
        assert submission.turn
        self.turn = submission.turn
        self._parsers = {job: submission.turn.parser() for job in self.jobs}
        self._introduced: set[Job] = set()

    def _choices(self, job: Job, report: Progress | Piece | Finished) -> Iterator[Json]:
        parser = self._parsers[job]
        if isinstance(report, Progress) and not self.options.return_progress:
            return
        # The role waits for the first token, so that the gateway can still retry until then.
        if job not in self._introduced or isinstance(report, Progress):
            self._introduced.add(job)
            yield {"delta": {"role": "assistant", "content": None}}
        if isinstance(report, Piece):
            deltas = parser.feed(report.text)
            if scored := self._scored([report]):
                logprobs = {"content": self._scores(scored)}
                yield {"delta": deltas.pop(0) if deltas else {}, "logprobs": logprobs}
            yield from ({"delta": delta} for delta in deltas)
        elif isinstance(report, Finished):
            last = [*parser.feed(report.text), *parser.finish(is_cut_short=report.ending != "eos")]
            yield from ({"delta": delta} for delta in last)
            yield {"delta": {}} | self._ending(job, parser.called_tools)

    def reader(self, job: Job) -> Callable[[], Json]:
        """Parses the reply into a message, and keeps nothing else of the request alive."""
        return partial(_message, self.turn, self._text(job), self.endings[job])

    def _whole_choice(self, job: Job) -> Json:
        message = self.reader(job)()
        scores = self._scores(self._scored(self._pieces[job]))
        has_scores = self.options.alternatives is not None
        return {
            "message": message,
            **self._ending(job, "tool_calls" in message),
            "logprobs": {"content": scores} if has_scores else None,
        }

    def _ending(self, job: Job, called_tools: bool) -> Json:
        reason, word = self._finish_reason(job), self.endings[job].stop_word
        ending = {"finish_reason": "tool_calls" if called_tools and reason == "stop" else reason}
        return ending | {"stopping_word": word} if word else ending


def _message(turn: Turn, text: str, finished: Finished) -> Json:
    parser = turn.parser()
    deltas = [*parser.feed(text), *parser.finish(is_cut_short=finished.ending != "eos")]
    message: Json = {"role": "assistant", "content": "".join(d.get("content", "") for d in deltas)}
    if reasoning := "".join(delta.get("reasoning_content", "") for delta in deltas):
        message["reasoning_content"] = reasoning
    calls: dict[int, Json] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        if call := calls.get(part["index"]):
            call["function"]["arguments"] += part["function"].get("arguments", "")
        else:
            function = {"arguments": ""} | part["function"]
            calls[part["index"]] = {"id": part["id"], "type": "function", "function": function}
    if calls:
        message |= {"content": message["content"] or None, "tool_calls": [*calls.values()]}
    return message


class TextShape(_OpenAi):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _choices(self, job: Job, report: Progress | Piece | Finished) -> Iterator[Json]:
        if isinstance(report, Finished):
            yield {"text": report.text, "logprobs": None, "finish_reason": self._finish_reason(job)}
        elif isinstance(report, Piece) and (report.text or report.logprobs):
            yield {"text": report.text, "logprobs": self._logprobs([report])}
        elif isinstance(report, Progress) and self.options.return_progress:
            yield {"text": "", "logprobs": None}

    def _whole_choice(self, job: Job) -> Json:
        logprobs = self._logprobs(self._pieces[job])
        return {
            "text": self._text(job),
            "logprobs": logprobs,
            "finish_reason": self._finish_reason(job),
        }

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        if not (scored := self._scored(pieces)):
            return None
        if self.options.stream:
            return text_logprobs([*self._scores(scored)])
        chosen = self._described([(one.token, one.logprob) for one in scored])
        lists = text_logprobs([score | {"top_logprobs": []} for score in chosen])
        rivals = (text_logprobs([score])["top_logprobs"][0] for score in self._scores(scored))
        return lists | {"top_logprobs": rivals, "content": self._scores(scored)}
