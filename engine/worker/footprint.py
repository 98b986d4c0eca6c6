"""How much memory a model's cache takes, measured on a small context."""

from dataclasses import dataclass

from engine.llama.context import Context
from engine.llama.model import Model
from engine.protocol.settings import WorkerSettings
from engine.protocol.tokens import Run, as_tokens


@dataclass(frozen=True)
class Footprint:
    cell_bytes: int
    """Of one token in the full-attention layers."""
    state_bytes: int
    """Of one sequence in the window and recurrent layers. Zero for a plain model."""


def measure(model: Model, settings: WorkerSettings) -> Footprint:
    """Ask llama.cpp instead of reasoning from the architecture. This also warms the model up."""
    probe = Context(model, settings, cells=256, sequences=1, batch=8)
    blocks, states = [], [len(probe.export_state(0))]
    for position in range(2):
        probe.decode([Run(0, position, as_tokens([0]), 1)])
        blocks.append(len(probe.export_block(0, 0, position + 1)))
        states.append(len(probe.export_state(0)))
    probe.close()
    empty, one, two = states
    return Footprint(blocks[1] - blocks[0], one - empty + (two - one) * model.window)
