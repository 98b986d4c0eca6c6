"""A model's settings, and what else a worker process is told at its start."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

SCOPE_HEADER = "X-Warmslot-Scope"
PIN_HEADER = "X-Warmslot-Pin"
DISK_FOLDER = "kv-v1"  # in the cache folder; its name has the format's version
MAX_BODY_BYTES = 64 * 2**20
MAX_SLOTS = 255  # llama.cpp has 256 sequence ids, and one is our scratch space
QUANTITY = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?b)?", re.IGNORECASE)
CHANGES_KV = "changes KV"


def _quantity(value: Any, bare_unit: int) -> int:
    match = QUANTITY.fullmatch(str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not a size such as 512MiB, 4g or 32k")
    number, prefix, suffix = match.groups()
    unit = 1024 ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1 if suffix else bare_unit
    return int(float(number) * unit)


Bytes = Annotated[int, BeforeValidator(lambda value: _quantity(value, 2**20))]
TokenCount = Annotated[int, BeforeValidator(lambda value: _quantity(value, 1))]
Positive = Annotated[int, Field(gt=0)]


class Adapter(BaseModel, frozen=True):
    path: Path
    scale: float = 1.0


def _adapters(value: Any) -> Any:
    listed = value if isinstance(value, list) else [value]
    return [{"path": one} if isinstance(one, str | Path) else one for one in listed]


Adapters = Annotated[list[Adapter], BeforeValidator(_adapters)]


class ModelSettings(BaseModel):
    """Declared once, for the flags, the config file, every llama.cpp context and the identity.

    `description` is a flag's help, and `examples` are llama-server's spellings of it. None asks
    the worker to fit the value to the machine.
    """

    threads: Positive | None = Field(None, description="threads in each worker", examples=["-t"])
    slots: Annotated[Positive, Field(le=MAX_SLOTS)] | None = Field(
        None, description="sequences that a worker holds", examples=["-np", "--parallel"]
    )
    gpu_layers: Annotated[int, CHANGES_KV] = Field(
        -1, ge=-1, description="layers to offload; -1 is all", examples=["-ngl", "--n-gpu-layers"]
    )
    ctx: TokenCount | None = Field(
        None, description="the longest conversation, in tokens", examples=["-c", "--ctx-size"]
    )
    kv_tokens: TokenCount | None = Field(None, description="the size of a worker's pool, in tokens")
    draft: bool = Field(True, description="guess tokens from the conversation's own text")
    lora: Adapters = Field([], description="a LoRA adapter")
    lora_init_without_apply: bool = Field(False, description="use adapters only when asked to")
    embeddings: bool = Field(False, description="serve embeddings", examples=["--embedding"])
    reranking: bool = Field(False, description="serve /v1/rerank", examples=["--rerank"])
    pooling: Literal["none", "mean", "cls", "last", "rank"] | None = Field(
        None, description="how a text's vectors become one: none, mean, cls, last or rank"
    )

    @field_validator("gpu_layers", mode="before")
    @classmethod
    def _all_layers(cls, value: Any) -> Any:
        return -1 if str(value).strip().lower() in ("all", "auto") else value

    @field_validator("ctx", "kv_tokens")
    @classmethod
    def _usable_size(cls, tokens: int | None) -> int | None:
        if tokens and not 16 <= tokens < 2**31:
            raise ValueError("must be at least 16 and below 2^31, or 0 to fit the model")
        return tokens or None

    def kv_values(self) -> list[Any]:
        fields = ModelSettings.model_fields.items()
        return [getattr(self, name) for name, field in fields if CHANGES_KV in field.metadata]


class WorkerSettings(ModelSettings):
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
    spare_memory: int
    """This worker's share of the RAM that was free before any worker started."""
    cache_ram: int
    cache_disk: int
    chat_template: str | None = None
    drain_seconds: float = 0
    """Zero under a gateway, which drains its requests before it stops its workers."""
