"""What a worker process is told at its start. None asks it to fit the value to the machine."""

from pathlib import Path

from pydantic import BaseModel

SCOPE_HEADER = "X-Warmslot-Scope"
PIN_HEADER = "X-Warmslot-Pin"
MAX_BODY_BYTES = 64 * 2**20
MAX_SLOTS = 255  # llama.cpp has 256 sequence ids, and one is our scratch space


class WorkerSettings(BaseModel):
    model: Path
    name: str
    cache_dir: Path
    socket: Path | None = None
    host: str = "127.0.0.1"
    port: int = 0
    key: str | None = None
    number: int = 0
    """Which of its model's `workers` this is. Those of all `models` divide the machine."""
    workers: int = 1
    models: int = 1
    other_weight_bytes: int = 0
    threads: int | None = None
    slots: int | None = None
    gpu_layers: int = -1
    ctx: int | None = None
    kv_tokens: int | None = None
    spare_memory: int
    """This worker's share of the RAM that was free before any worker started."""
    cache_ram: int
    cache_disk: int
    chat_template: str | None = None
    draft: bool = True
    drain_seconds: float = 0
    """Zero under a gateway, which drains its requests before it stops its workers."""
