"""A context that makes vectors or scores of texts."""

from collections.abc import Sequence

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from engine.llama.context import Context
from engine.llama.model import Pooling
from engine.protocol.tokens import Run, Tokens

Vector = NDArray[np.float32]


class PoolingContext(Context):
    def embed(self, texts: Sequence[Tokens]) -> list[Vector]:
        """For each text its vector, its score as a vector of one, or a row for each token.

        Several texts must fit one batch. So must a single one, unless the model is a decoder.
        """
        if self._memory:
            llama.llama_memory_clear(self._memory, False)
        rows = []
        for runs in self._steps(texts):
            self._compute(runs)
            if self._model.pooling == Pooling.NONE:
                shape = (sum(run.outputs for run in runs), self._model.width)
                rows.append(
                    np.ctypeslib.as_array(llama.llama_get_embeddings(self._handle), shape).copy()
                )
        if rows:
            return np.split(np.concatenate(rows), np.cumsum([*map(len, texts[:-1])], dtype=int))
        width = 1 if self._model.pooling == Pooling.RANK else self._model.width
        vectors = (llama.llama_get_embeddings_seq(self._handle, n) for n in range(len(texts)))
        return [np.ctypeslib.as_array(vector, (width,)).copy() for vector in vectors]

    def _steps(self, texts: Sequence[Tokens]) -> list[list[Run]]:
        if len(texts) > 1:
            return [[Run(number, 0, text, len(text)) for number, text in enumerate(texts)]]
        size = llama.llama_n_batch(self._handle)
        parts = {start: texts[0][start : start + size] for start in range(0, len(texts[0]), size)}
        return [[Run(0, start, part, len(part))] for start, part in parts.items()]
