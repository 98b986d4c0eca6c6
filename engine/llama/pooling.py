"""A context that pools each text into one vector."""

from collections.abc import Sequence

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from engine.llama.context import Context
from engine.protocol.tokens import Run, Tokens


class PoolingContext(Context):
    def embed(self, texts: Sequence[Tokens]) -> list[NDArray[np.float32]]:
        if self._memory:
            llama.llama_memory_clear(self._memory, False)
        self._compute([Run(number, 0, text, len(text)) for number, text in enumerate(texts)])
        vectors = (llama.llama_get_embeddings_seq(self._handle, n) for n in range(len(texts)))
        return [np.ctypeslib.as_array(vector, (self._model.width,)).copy() for vector in vectors]
