"""llama.cpp's native completion."""

from collections.abc import Iterator
from typing import Any

from engine.protocol.errors import Json
from engine.scheduler.job import Job
from engine.scheduler.reports import Finished, Piece, Progress
from engine.server.shapes.base import Shape, timings


class NativeShape(Shape):
    terminator = b""

    def chunks(self, job: Job, report: Progress | Piece | Finished) -> Iterator[Json]:
        if isinstance(report, Finished):
            yield self._final(job, report.text, [])
        elif isinstance(report, Piece):
            extras = {"timings": timings(job.stats)} if self.options.timings_per_token else {}
            yield self._partial(job, report.text, [report]) | extras
        elif self.options.return_progress:
            yield self._partial(job, "", []) | self._progress(job, report)

    def whole(self) -> Any:
        results = (self._final(job, self._text(job), self._pieces[job]) for job in self.jobs)
        return next(results) if len(self.jobs) == 1 else results

    def _partial(self, job: Job, text: str, pieces: list[Piece]) -> Json:
        gives_tokens = self.options.stream or self.options.return_tokens
        result = {
            "index": job.choice,
            "content": text,
            "tokens": [piece.token for piece in pieces if gives_tokens],
            "stop": False,
            "id_slot": job.stats.slot,
            "tokens_predicted": len(self._pieces[job]),
            "tokens_evaluated": job.stats.prompt,
        }
        scored = self._scored(pieces)
        return result | {"completion_probabilities": self._scores(scored)} if scored else result

    def _final(self, job: Job, text: str, pieces: list[Piece]) -> Json:
        finished = self.endings[job]
        return self._partial(job, text, pieces) | {
            "stop": True,
            "model": self._model,
            "prompt": self._vocabulary.detokenize(job.prompt),
            "generation_settings": self.options.model_dump()
            | {"n_predict": self.options.max_tokens},
            "has_new_line": "\n" in self._text(job),
            "truncated": job.stats.truncated,
            "stop_type": finished.ending,
            "stopping_word": finished.stop_word or "",
            "tokens_cached": job.stats.cached,
            "timings": timings(job.stats),
        }
