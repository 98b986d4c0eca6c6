"""The three shapes of an answer: OpenAI chat, OpenAI text and llama.cpp's native completion."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import reduce
from typing import Any

from engine.decoding.job import Finished, Job, Progress, Usage
from engine.decoding.reply import Piece
from engine.decoding.sampling import Logprobs
from engine.errors import Json
from engine.llama.vocabulary import Vocabulary
from engine.server.submission import Submission
from engine.web import DONE


class Shape(ABC):
    """Collects the reports of a request's jobs, and words them as chunks or as a whole."""

    terminator = DONE

    def __init__(self, submission: Submission, model: str, vocabulary: Vocabulary) -> None:
        self.options = submission.options
        self.jobs = submission.jobs
        self.endings: dict[Job, Finished] = {}
        self._model = model
        self._vocabulary = vocabulary
        self._pieces: dict[Job, list[Piece]] = {job: [] for job in self.jobs}

    @property
    def is_complete(self) -> bool:
        return len(self.endings) == len(self.jobs)

    def collect(self, job: Job, report: Progress | Piece | Finished) -> None:
        if isinstance(report, Piece):
            self._pieces[job].append(report)
        elif isinstance(report, Finished):
            self.endings[job] = report

    @abstractmethod
    def chunks(self, job: Job, report: Progress | Piece | Finished) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Any: ...

    def _text(self, job: Job) -> str:
        return "".join(piece.text for piece in self._pieces[job]) + self.endings[job].text

    def _progress(self, job: Job, report: Progress) -> Json:
        usage = job.usage
        cached = max(0, report.processed - usage.computed)
        sizes = {"total": usage.prompt, "cache": cached, "processed": report.processed}
        return {"prompt_progress": sizes | {"time_ms": round(usage.prompt_seconds * 1000)}}

    def _scores(self, pieces: list[Piece]) -> list[Json]:
        return [self._score(piece.logprobs) for piece in pieces if piece.logprobs]

    def _score(self, scores: Logprobs) -> Json:
        def describe(token: int, logprob: float) -> Json:
            data = self._vocabulary.piece(token)
            text = data.decode(errors="ignore")
            return {
                "id": token,
                "token": text,
                "bytes": list(data),
                "logprob": max(logprob, -9999.0),
            }

        alternatives = [describe(*alternative) for alternative in scores.alternatives]
        return describe(scores.token, scores.logprob) | {"top_logprobs": alternatives}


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
            extras = {"timings": timings(job.usage)}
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
        choices = [{"index": job.choice} | self._whole_choice(job) for job in self.jobs]
        return self._head | {"choices": choices} | self._totals()

    def _finish_reason(self, job: Job) -> str:
        return "length" if self.endings[job].ending == "limit" else "stop"

    def _totals(self) -> Json:
        """A prompt counts once, as the choice that computed most of it saw it."""
        n = self.options.n
        groups = (self.jobs[start : start + n] for start in range(0, len(self.jobs), n))
        usages = [max((job.usage for job in group), key=lambda u: u.computed) for group in groups]
        total = reduce(Usage.plus, usages)
        generated = sum(job.usage.generated for job in self.jobs)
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
        self._turn = submission.turn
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
            if report.logprobs:
                logprobs = {"content": self._scores([report])}
                yield {"delta": deltas.pop(0) if deltas else {}, "logprobs": logprobs}
            yield from ({"delta": delta} for delta in deltas)
        elif isinstance(report, Finished):
            yield from ({"delta": delta} for delta in [*parser.feed(report.text), *parser.finish()])
            yield {"delta": {}} | self._ending(job, parser.called_tools)

    def message(self, job: Job) -> Json:
        parser = self._turn.parser()
        deltas = [*parser.feed(self._text(job)), *parser.finish()]
        message: Json = {
            "role": "assistant",
            "content": "".join(d.get("content", "") for d in deltas),
        }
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

    def _whole_choice(self, job: Job) -> Json:
        message = self.message(job)
        has_scores = self.options.alternatives is not None
        return {
            "message": message,
            **self._ending(job, "tool_calls" in message),
            "logprobs": {"content": self._scores(self._pieces[job])} if has_scores else None,
        }

    def _ending(self, job: Job, called_tools: bool) -> Json:
        reason, word = self._finish_reason(job), self.endings[job].stop_word
        ending = {"finish_reason": "tool_calls" if called_tools and reason == "stop" else reason}
        return ending | {"stopping_word": word} if word else ending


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
        """OpenAI's clients read the parallel lists, and llama.cpp's read `content`."""
        if not (scores := self._scores(pieces)):
            return None
        return {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [{t["token"]: t["logprob"] for t in s["top_logprobs"]} for s in scores],
            "content": scores,
        }


class NativeShape(Shape):
    terminator = b""

    def chunks(self, job: Job, report: Progress | Piece | Finished) -> Iterator[Json]:
        if isinstance(report, Finished):
            yield self._final(job, report.text, [])
        elif isinstance(report, Piece):
            extras = {"timings": timings(job.usage)} if self.options.timings_per_token else {}
            yield self._partial(job, report.text, [report]) | extras
        elif self.options.return_progress:
            yield self._partial(job, "", []) | self._progress(job, report)

    def whole(self) -> Any:
        results = [self._final(job, self._text(job), self._pieces[job]) for job in self.jobs]
        return results[0] if len(results) == 1 else results

    def _partial(self, job: Job, text: str, pieces: list[Piece]) -> Json:
        gives_tokens = self.options.stream or self.options.return_tokens
        result = {
            "index": job.choice,
            "content": text,
            "tokens": [piece.token for piece in pieces if gives_tokens],
            "stop": False,
            "id_slot": job.usage.slot,
            "tokens_predicted": len(self._pieces[job]),
            "tokens_evaluated": job.usage.prompt,
        }
        scores = self._scores(pieces)
        return result | {"completion_probabilities": scores} if scores else result

    def _final(self, job: Job, text: str, pieces: list[Piece]) -> Json:
        finished = self.endings[job]
        return self._partial(job, text, pieces) | {
            "stop": True,
            "model": self._model,
            "prompt": self._vocabulary.detokenize(job.prompt),
            "generation_settings": self.options.model_dump()
            | {"n_predict": self.options.max_tokens},
            "has_new_line": "\n" in self._text(job),
            "truncated": job.usage.truncated,
            "stop_type": finished.ending,
            "stopping_word": finished.stop_word or "",
            "tokens_cached": job.usage.cached,
            "timings": timings(job.usage),
        }


def timings(usage: Usage) -> Json:
    """llama-server's `timings`, and under `warmslot` where the cached tokens came from."""
    result: Json = {"cache_n": usage.cached}
    for phase, tokens, seconds in (
        ("prompt", usage.prompt - usage.cached, usage.prompt_seconds),
        ("predicted", usage.generated, usage.reply_seconds),
    ):
        result[f"{phase}_n"] = tokens
        result[f"{phase}_ms"] = seconds * 1000
        result[f"{phase}_per_token_ms"] = seconds * 1000 / tokens if tokens else 0.0
        result[f"{phase}_per_second"] = tokens / seconds if seconds else 0.0
    details = {"slot": usage.slot, "reused": dict(+usage.reused), "known": usage.known}
    return result | {
        "draft_n": usage.drafted,
        "draft_n_accepted": usage.accepted,
        "warmslot": details,
    }
