"""What a model would need and could do. `python -m engine.survey` finds it out without serving."""

from pydantic import BaseModel


class Memory(BaseModel, frozen=True):
    ram: int = 0
    gpu: int = 0
    """On cards with memory of their own. Memory that a GPU shares with the CPU counts as RAM."""


class Survey(BaseModel, frozen=True):
    least: Memory
    """For all its workers: the weights, and the smallest cache that its settings allow."""
    weights: Memory
    task: str = "completion"
    """Or `embedding` or `rerank`."""
    shares_cores: bool = True
    """Whether it divides the cores with the other models that are busy."""
    gpu_memory: int
    """All that this machine's cards have."""
    plan: str
    """The devices and sizes that it would get, in words."""
