"""How much memory a model's cache takes, and of what kind, measured on a small context."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np

from engine.llama.context import Context
from engine.llama.model import Model
from engine.protocol.errors import StartupError
from engine.protocol.settings import WorkerSettings
from engine.protocol.tokens import Run, as_tokens

PROBE_CELLS = 256
PROBE_BATCH = 8


@dataclass(frozen=True)
class Footprint:
    cell_bytes: int
    """Of one token in the full-attention layers."""
    state_bytes: int
    """Of one sequence in the window and recurrent layers. Zero for a plain model."""
    has_blocks: bool = True
    """Otherwise llama.cpp can copy and save only whole sequences."""
    shares_cells: bool = True
    """Otherwise each sequence id has all of a context's cells, and a state fits only a context
    with as many ids."""
    picks_rows: bool = True
    """Otherwise llama.cpp's graph of this model ignores which tokens are to get logits."""


def measure(model: Model, settings: WorkerSettings) -> Footprint:
    """Ask llama.cpp instead of reasoning from the architecture. This also warms the model up."""

    def open_probe(sequences: int) -> closing[Context]:
        return closing(
            Context(model, settings, cells=PROBE_CELLS, sequences=sequences, batch=PROBE_BATCH)
        )

    with open_probe(1) as probe:
        if not probe.has_memory:
            raise StartupError(
                f"{settings.name} cannot chat: it does not write one token after another. "
                "It may be a diffusion model, or an encoder."
            )
        empty = len(probe.export_sequence(0))
        picks_rows = _picks_rows(probe)
        has_blocks = probe.has_blocks(0)
        probe.clear(0)
        if has_blocks:
            return Footprint(*_with_blocks(probe, model), picks_rows=picks_rows)
        cell_bytes, state_bytes = _whole_sequences(probe, model)
    with open_probe(2) as wider:
        shares_cells = len(wider.export_sequence(0)) == empty
    return Footprint(cell_bytes, state_bytes, has_blocks, shares_cells, picks_rows)


def _picks_rows(probe: Context) -> bool:
    """Leaves two tokens in the probe."""
    tokens = as_tokens([0, 1])
    first, second = map(np.copy, probe.decode([Run(0, 0, tokens, 2)]))
    probe.clear(0)
    [last] = probe.decode([Run(0, 0, tokens, 1)])
    # A graph that picks none does the same work both times, so the wrong row is an exact copy.
    return np.array_equal(last, second) or not np.array_equal(last, first)


def _with_blocks(probe: Context, model: Model) -> tuple[int, int]:
    blocks, states = [], [len(probe.export_state(0))]
    for position in range(2):
        probe.decode([Run(0, position, as_tokens([0]), 1)])
        blocks.append(len(probe.export_block(0, 0, position + 1)))
        states.append(len(probe.export_state(0)))
    empty, one, two = states
    return blocks[1] - blocks[0], one - empty + (two - one) * model.window


def _whole_sequences(probe: Context, model: Model) -> tuple[int, int]:
    """By the batch, since such memory may compress several tokens into one row."""
    cells, states = [], []
    for position in (0, PROBE_BATCH):
        probe.decode([Run(0, position, as_tokens([0] * PROBE_BATCH), 1)])
        states.append(len(probe.export_state(0)))
        cells.append(len(probe.export_sequence(0)) - states[-1])
    # llama.cpp reports no window where a sequence cannot go back within it.
    window = int(model.architecture_value("attention.sliding_window") or 0)
    state_bytes = states[0] + (states[1] - states[0]) * window // PROBE_BATCH
    return (cells[1] - cells[0]) // PROBE_BATCH, state_bytes
