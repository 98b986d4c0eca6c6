"""What every shape of an answer has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from engine.llama.vocabulary import Vocabulary
from engine.protocol.errors import Json
from engine.protocol.web import DONE
from engine.scheduler.job import Job, JobStats
from engine.scheduler.reports import Finished, Logprobs, Piece, Progress
from engine.worker.submission import Submission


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
        usage = job.stats
        # The first report is of the cached part. `usage` may have moved on since it was made.
        cached = self._first_progress.setdefault(job, report.processed)
        sizes = {"total": usage.prompt, "cache": cached, "processed": report.processed}
        return {"prompt_progress": sizes | {"time_ms": round(usage.prompt_seconds * 1000)}}

    def _scores(self, pieces: list[Piece]) -> list[Json]:
        return [self._score(piece.logprobs) for piece in pieces if piece.logprobs]

    def _score(self, scores: Logprobs) -> Json:
        is_draw = self.options.post_sampling_probs

        def describe(token: int, logprob: float) -> Json:
            data = self._vocabulary.piece(token)
            text = data.decode(errors="ignore")
            return {
                "id": token,
                "token": text,
                "bytes": list(data),
                "logprob": max(logprob, -9999.0),
            } | ({"prob": math.exp(logprob)} if is_draw else {})

        alternatives = [describe(*alternative) for alternative in scores.alternatives]
        score = describe(scores.token, scores.logprob) | {"top_logprobs": alternatives}
        return score | {"top_probs": alternatives} if is_draw else score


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
