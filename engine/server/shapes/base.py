"""What every shape of an answer has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import Json, invalid
from engine.protocol.web import DONE
from engine.scheduler.job import Job, JobStats
from engine.scheduler.reports import Finished, Logprobs, Piece, Progress
from engine.worker.submission import Submission

MAX_HELD_LOGPROBS = 2**23  # of one answer that is not streamed, at 8 bytes each


class Shape(ABC):
    """Collects the reports of a request's jobs, and words them as chunks or as a whole."""

    terminator = DONE

    def __init__(self, submission: Submission, model: str, vocabulary: Vocabulary) -> None:
        self.options = submission.options
        self.tasks = submission.tasks
        self.jobs = [task.job for task in self.tasks]
        self.endings: dict[Job, Finished] = {}
        self._model = model
        self._vocabulary = vocabulary
        self._pieces: dict[Job, list[Piece]] = {job: [] for job in self.jobs}
        self._first_progress: dict[Job, int] = {}
        self._held_logprobs = 0
        if not self.options.stream:
            # Without `max_tokens`, a reply will most likely end long before the limit.
            tokens = len(self.jobs) * self.options.max_tokens
            _check_logprobs(tokens * (self.options.alternatives or 0))

    @property
    def is_complete(self) -> bool:
        return len(self.endings) == len(self.jobs)

    def collect(self, job: Job, report: Progress | Piece | Finished) -> None:
        if isinstance(report, Piece):
            if report.logprobs and self.options.stream:
                report = report._replace(logprobs=None)
            elif report.logprobs:
                self._held_logprobs += len(report.logprobs.rivals)
                _check_logprobs(self._held_logprobs)
            self._pieces[job].append(report)
        elif isinstance(report, Finished):
            self.endings[job] = report

    @abstractmethod
    def chunks(self, job: Job, report: Progress | Piece | Finished) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Any:
        """For `writing.encode`: its long lists are iterators."""

    def _text(self, job: Job) -> str:
        return "".join(piece.text for piece in self._pieces[job]) + self.endings[job].text

    def _progress(self, job: Job, report: Progress) -> Json:
        usage = job.stats
        # The first report is of the cached part. `usage` may have moved on since it was made.
        cached = self._first_progress.setdefault(job, report.processed)
        sizes = {"total": usage.prompt, "cache": cached, "processed": report.processed}
        return {"prompt_progress": sizes | {"time_ms": round(usage.prompt_seconds * 1000)}}

    def _scored(self, pieces: list[Piece]) -> list[Logprobs]:
        return [piece.logprobs for piece in pieces if piece.logprobs]

    def _scores(self, scored: list[Logprobs]) -> Iterable[Json]:
        scores = map(self._score, scored)
        return list(scores) if self.options.stream else scores

    def _score(self, scores: Logprobs) -> Json:
        alternatives = self._described(scores.alternatives)
        [score] = self._described([(scores.token, scores.logprob)])
        score["top_logprobs"] = alternatives
        return score | {"top_probs": alternatives} if self.options.post_sampling_probs else score

    def _described(self, scores: list[tuple[int, float]]) -> list[Json]:
        vocabulary = self._vocabulary
        described = [
            {**_spelled(vocabulary, token), "logprob": logprob if logprob > -9999 else -9999.0}
            for token, logprob in scores
        ]
        if self.options.post_sampling_probs:
            for one, (_, logprob) in zip(described, scores, strict=True):
                one["prob"] = math.exp(logprob)
        return described


@lru_cache(2**14)
def _spelled(vocabulary: Vocabulary, token: int) -> Json:
    data = vocabulary.piece(token)
    return {"id": token, "token": data.decode(errors="ignore"), "bytes": list(data)}


def _check_logprobs(count: int) -> None:
    if count > MAX_HELD_LOGPROBS:
        raise invalid(
            "top_logprobs",
            f"an answer that is not streamed has at most {MAX_HELD_LOGPROBS} log-probabilities. "
            "Stream it, or lower n, max_tokens or top_logprobs",
        )


def timings(usage: JobStats) -> Json:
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
