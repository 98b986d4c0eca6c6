"""A llama.cpp context: one KV pool, and the batches that fill it. One thread owns each."""

import ctypes
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import llama_cpp as llama
import numpy as np

from engine.llama import library
from engine.llama.adapters import LoraAdapter
from engine.llama.model import Model
from engine.llama.params import context_params
from engine.protocol.settings import ModelSettings
from engine.protocol.tokens import Logits, Run

WHOLE_STATE = 0
PARTIAL_STATE = 1  # only what cannot be cut into blocks: window layers and recurrent state
STATE_HEADER_BYTES = 8
# Given several, llama.cpp's graph writes their recurrent states over other sequences', or aborts.
ONE_SEQUENCE_A_BATCH = ("plamo2",)


class LlamaError(Exception):
    """llama.cpp could not allocate or compute."""


@dataclass
class Cores:
    """The threads that a worker may use right now. They would spin against other busy models'."""

    alone: int
    busy_models: int = 1

    @property
    def threads(self) -> int:
        return max(1, self.alone // self.busy_models)


class Context:
    def __init__(
        self, model: Model, settings: ModelSettings, *, cells: int, sequences: int, batch: int
    ) -> None:
        params = context_params(settings, cells=cells, sequences=sequences + 1, batch=batch)
        params.pooling_type = model.pooling
        params.embeddings = model.is_embedding
        handle = llama.llama_init_from_model(model.handle, params)
        if not handle:
            raise LlamaError(library.take_error())
        self._handle = handle
        self._memory = llama.llama_get_memory(handle)
        self._model = model
        self._scratch = sequences
        self._batch = _Batch(batch, sequences)
        self._empty_state = self._export(self._scratch, PARTIAL_STATE)
        self._splits_batches = model.metadata("general.architecture") in ONE_SEQUENCE_A_BATCH
        self.has_memory = bool(self._memory)
        self.has_window = model.window > 0
        self.seconds_computing = 0.0
        self.cores: Cores | None = None
        """Without them, it keeps to the threads of its settings."""
        self.asks_for_every_row = False
        """Set this for a model that gives a batch's first rows of logits, whichever it is asked."""
        self.on_close: Callable[[], None] = lambda: None

    def close(self) -> None:
        llama.llama_free(self._handle)
        self.on_close()

    def use_adapters(self, adapters: Sequence[tuple[LoraAdapter, float]]) -> None:
        """For the batches from now on, each at its scale. This costs nothing if they are in use."""
        count = len(adapters)
        handles = (llama.llama_adapter_lora_p_ctypes * count)(*(one.handle for one, _ in adapters))
        scales = (ctypes.c_float * count)(*(scale for _, scale in adapters))
        llama.llama_set_adapters_lora(self._handle, handles, count, scales)

    def decode(self, runs: Sequence[Run]) -> list[Logits]:
        """Compute the runs. Returns a row of logits for each output, valid until the next call."""
        if self._splits_batches and len(runs) > 1:
            return [row.copy() for run in runs for row in self.decode([run])]
        if not (self.asks_for_every_row and any(run.outputs for run in runs)):
            return self._decode(runs)
        rows = self._decode([run._replace(outputs=len(run.tokens)) for run in runs])
        ends = accumulate(len(run.tokens) for run in runs)
        return [
            rows[n]
            for run, end in zip(runs, ends, strict=True)
            for n in range(end - run.outputs, end)
        ]

    def _decode(self, runs: Sequence[Run]) -> list[Logits]:
        self._compute(runs)
        outputs = sum(run.outputs for run in runs)
        if not outputs:
            return []
        width = self._model.vocabulary.size
        first = llama.llama_get_logits(self._handle).contents
        memory = (ctypes.c_float * (outputs * width)).from_address(ctypes.addressof(first))
        return list(np.frombuffer(memoryview(memory), np.float32).reshape(outputs, width))

    def _compute(self, runs: Sequence[Run]) -> None:
        batch = self._batch.fill(runs)
        if self.cores:
            llama.llama_set_n_threads(self._handle, self.cores.threads, self.cores.threads)
        started = time.perf_counter()
        status = llama.llama_decode(self._handle, batch)
        llama.llama_synchronize(self._handle)
        self.seconds_computing += time.perf_counter() - started
        if status != 0:
            raise LlamaError(f"llama_decode returned {status}: {library.take_error()}")

    def share(self, source: int, target: int, end: int, start: int = 0) -> None:
        """Give `target` the cells of `source` in a range of positions. Copies no data."""
        llama.llama_memory_seq_cp(self._memory, source, target, start, end)

    def clear(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def truncate(self, sequence: int, length: int) -> None:
        """Drop the cells from `length` on. Window and recurrent layers then need `load_state`."""
        if not llama.llama_memory_seq_rm(self._memory, sequence, length, -1):
            # A recurrent state refuses to be cut, but the attention cells can be copied without it.
            self.share(sequence, self._scratch, length)
            self.clear(sequence)
            self.share(self._scratch, sequence, length)
            self.clear(self._scratch)

    def cut(self, sequence: int, length: int) -> None:
        """`truncate` for memory without blocks. Some of it obeys only after `load_state`."""
        if not llama.llama_memory_seq_rm(self._memory, sequence, length, -1):
            self.load_state(sequence, self._empty_state)
            llama.llama_memory_seq_rm(self._memory, sequence, length, -1)

    def has_blocks(self, sequence: int) -> bool:
        """Whether this sequence, which must not be empty, is saved with its partial state last.

        Memory that is laid out otherwise has an indexer, or compresses its cells. It also aborts
        the process when asked to share a range, so that cannot be tried.
        """
        partial = self._export(sequence, PARTIAL_STATE)[STATE_HEADER_BYTES:]
        return self.export_sequence(sequence).endswith(partial)

    def export_block(self, sequence: int, start: int, end: int) -> bytes:
        """The full-attention cells of a range, with none of the sequence's partial state."""
        self.share(sequence, self._scratch, end, start)
        if self._model.is_recurrent:
            self.load_state(self._scratch, self._empty_state)  # spares copying megabytes out
        whole = self._export(self._scratch, WHOLE_STATE)
        partial_bytes = self._size(self._scratch, PARTIAL_STATE) - STATE_HEADER_BYTES
        self.clear(self._scratch)
        # llama.cpp writes the partial state last. An empty one takes its place.
        return b"".join(
            [whole[: len(whole) - partial_bytes], self._empty_state[STATE_HEADER_BYTES:]]
        )

    def append_block(self, sequence: int, block: bytes | memoryview, start: int, end: int) -> bool:
        """Add the block's cells in a range of positions to a sequence that ends at `start`."""
        loaded = self._load(self._scratch, block, WHOLE_STATE)
        if loaded:
            self.share(self._scratch, sequence, end, start)
        self.clear(self._scratch)
        return loaded

    def export_state(self, sequence: int) -> bytes:
        """A checkpoint: the window and recurrent layers, as they are at the sequence's end."""
        return bytes(self._export(sequence, PARTIAL_STATE))

    def load_state(self, sequence: int, state: bytes | memoryview) -> bool:
        return self._load(sequence, state, PARTIAL_STATE)

    def export_sequence(self, sequence: int) -> bytes:
        return bytes(self._export(sequence, WHOLE_STATE))

    def load_sequence(self, sequence: int, state: bytes | memoryview) -> bool:
        return self._load(sequence, state, WHOLE_STATE)

    def _size(self, sequence: int, flags: int) -> int:
        return int(llama.llama_state_seq_get_size_ext(self._handle, sequence, flags))

    def _export(self, sequence: int, flags: int) -> memoryview:
        buffer = np.empty(self._size(sequence, flags), np.uint8)
        pointer = buffer.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        size = llama.llama_state_seq_get_data_ext(
            self._handle, pointer, buffer.size, sequence, flags
        )
        if size != buffer.size:
            raise LlamaError(library.take_error())
        return buffer.data

    def _load(self, sequence: int, data: bytes | memoryview, flags: int) -> bool:
        pointer = np.frombuffer(data, np.uint8).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        size = llama.llama_state_seq_set_data_ext(self._handle, pointer, len(data), sequence, flags)
        return bool(size == len(data))


class _Batch:
    """A `llama_batch` over numpy arrays, so that a run is filled in by slices."""

    def __init__(self, capacity: int, sequences: int) -> None:
        self._tokens = np.zeros(capacity, np.int32)
        self._positions = np.zeros(capacity, np.int32)
        self._ones = np.ones(capacity, np.int32)
        self._outputs = np.zeros(capacity, np.int8)
        self._sequence_ids = np.arange(sequences, dtype=np.int32)
        self._sequence_pointers = np.zeros(capacity, np.uintp)
        self._first_id_address: int = self._sequence_ids.ctypes.data
        int32_pointer = ctypes.POINTER(ctypes.c_int32)
        self._batch = llama.llama_batch(
            token=self._tokens.ctypes.data_as(int32_pointer),
            pos=self._positions.ctypes.data_as(int32_pointer),
            n_seq_id=self._ones.ctypes.data_as(int32_pointer),
            seq_id=self._sequence_pointers.ctypes.data_as(ctypes.POINTER(int32_pointer)),
            logits=self._outputs.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(self, runs: Sequence[Run]) -> llama.llama_batch:
        self._outputs[: self._batch.n_tokens] = 0
        end = 0
        for run in runs:
            start, end = end, end + len(run.tokens)
            self._tokens[start:end] = run.tokens
            self._positions[start:end] = np.arange(run.start, run.start + len(run.tokens))
            self._sequence_pointers[start:end] = self._first_id_address + 4 * run.sequence
            self._outputs[end - run.outputs : end] = 1
        self._batch.n_tokens = end
        return self._batch
