"""A model's settings, and what else a worker process is told at its start."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from engine.protocol.defaults import Natural, RequestDefaults
from engine.protocol.values import (
    LOWERED,
    Mode,
    Positive,
    Spelling,
    Switch,
    TokenCount,
    UserPath,
    Verbatim,
    comma_separated,
    is_off,
    is_on,
    listed,
    unset_by,
    word,
)

SCOPE_HEADER = "X-Warmslot-Scope"
PIN_HEADER = "X-Warmslot-Pin"
DISK_FOLDER = "kv-v1"  # in the cache folder; its name has the format's version
MAX_BODY_BYTES = 64 * 2**20
MAX_SLOTS = 255  # llama.cpp has 256 sequence ids, and one is our scratch space
MAX_GPUS = 16  # llama.cpp's limit
MAX_BATCH = 2**20
CHANGES_KV = "changes KV"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

CacheType = Annotated[
    Literal["f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"],
    LOWERED,
]
Threads = Annotated[Annotated[Positive, Field(le=512)] | None, unset_by("-1", "0", "auto")]
BatchSize = Annotated[TokenCount, Field(gt=0, le=MAX_BATCH)]
Factor = Annotated[float, Field(ge=0, le=1e12)]
YarnFactor = Annotated[float, Field(ge=-1, le=1e12), CHANGES_KV]


class Adapter(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    path: UserPath
    scale: float = 1.0


def adapter_tables(value: Any) -> list[Any]:
    return [{"path": one} if isinstance(one, str | Path) else one for one in comma_separated(value)]


def _scaled_adapters(value: Any) -> list[Any]:
    parts = [str(one).rpartition(":") for one in comma_separated(value)]
    if not all(path for path, _, _ in parts):
        raise ValueError("give each adapter as FILE:SCALE")
    return [{"path": path, "scale": scale} for path, _, scale in parts]


def _inverse(value: Any) -> float:
    if not float(word(value)) > 0:
        raise ValueError("must be above 0")
    return 1 / float(value)


def _proportions(value: Any) -> list[Any]:
    return comma_separated(value.replace("/", ",") if isinstance(value, str) else value)


def _overrides(value: Any) -> list[Any]:
    """Not `comma_separated`: the comma of a pattern's `{1,2}` needs no quotes."""
    texts = listed(value)
    rules = [rule.strip() for text in texts for rule in re.split(r",(?!\d*})", str(text)) if rule]
    if wrong := [rule for rule in rules if not re.fullmatch(r".*=\s*\w+", rule)]:
        raise ValueError(f"{wrong[0]!r} is not a pattern and a buffer type, such as exps=CPU")
    return rules


class Devices(BaseModel, defer_build=True):
    """Where the weights go, and how they are read."""

    gpu_layers: int = Field(
        -1,
        ge=-1,
        lt=2**31,
        description="layers to offload; -1 is all",
        examples=["-ngl", "--n-gpu-layers"],
    )
    device: Annotated[tuple[str, ...], BeforeValidator(comma_separated)] = Field(
        (), description="the GPUs to use, such as CUDA0,CUDA1, or none", examples=["-dev"]
    )
    split_mode: Annotated[Literal["none", "layer", "row", "tensor"], LOWERED] | None = Field(
        None, description="how GPUs share a model: none, layer, row or tensor", examples=["-sm"]
    )
    tensor_split: Annotated[tuple[Factor, ...], BeforeValidator(_proportions)] = Field(
        (), max_length=MAX_GPUS, description="each GPU's part, such as 3,1", examples=["-ts"]
    )
    main_gpu: int | None = Field(
        None, ge=-1, description="the GPU that --split-mode none uses", examples=["-mg"]
    )
    cpu_moe: Annotated[Switch, CHANGES_KV] = Field(
        False, description="keep all experts on the CPU", examples=["-cmoe"]
    )
    n_cpu_moe: Annotated[Natural, CHANGES_KV] = Field(
        0, description="keep this many layers' experts on the CPU", examples=["-ncmoe"]
    )
    n_cpu_ffn: Annotated[Natural, CHANGES_KV] = Field(
        0, description="keep this many layers' dense FFN on the CPU", examples=["-ncffn"]
    )
    override_tensor: Annotated[list[str], BeforeValidator(_overrides), CHANGES_KV] = Field(
        [], description="where matching tensors go, such as exps=CPU", examples=["-ot"]
    )
    kv_offload: Annotated[Switch, Spelling("-nkvo", is_off, True), CHANGES_KV] = Field(
        True, description="keep an offloaded layer's KV on its GPU", examples=["-kvo"]
    )
    op_offload: Annotated[Switch, CHANGES_KV] = Field(
        True, description="let a GPU compute prompts with the CPU's weights"
    )
    repack: Annotated[Switch, Spelling("-nr", is_off, True), CHANGES_KV] = Field(
        True, description="copy weights into the CPU's fastest layout"
    )
    host_buffers: Annotated[Switch, Spelling("--no-host", is_off, True), CHANGES_KV] = Field(
        True, description="put the CPU's weights in a GPU's pinned memory"
    )
    load_mode: Annotated[
        Literal["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"],
        LOWERED,
        Spelling("-dio --direct-io", lambda value: "dio" if is_on(value) else "auto", True),
        Spelling("-ndio --no-direct-io", lambda value: "auto" if is_on(value) else "dio", True),
    ] = Field("auto", description="auto, none, mmap, mlock, mmap+mlock or dio", examples=["-lm"])
    mmap: Switch = Field(True, description="map the weights from their file")
    mlock: Switch = Field(False, description="keep the weights from being paged out")
    lazy_mode: Mode = Field(
        "auto", description="read huge tables on demand: on, off or auto", examples=["-lzm"]
    )
    numa: Annotated[Literal["distribute", "isolate", "numactl"], LOWERED] | None = Field(
        None, description="placement on a NUMA machine: distribute, isolate or numactl"
    )

    @field_validator("gpu_layers", mode="before")
    @classmethod
    def _all_layers(cls, value: Any) -> Any:
        return -1 if word(value) in ("all", "auto") else value

    @property
    def maps_weights(self) -> bool:
        return self.mmap and self.load_mode in ("auto", "mmap", "mmap+mlock")


class Attention(BaseModel, defer_build=True):
    """How KV is computed and kept. A zero or a negative factor leaves it to the model."""

    flash_attn: Annotated[Mode, CHANGES_KV] = Field(
        "auto", description="flash attention: on, off or auto", examples=["-fa"]
    )
    cache_type_k: Annotated[CacheType, CHANGES_KV] = Field(
        "f16", description="the type of the cached keys, such as q8_0", examples=["-ctk"]
    )
    cache_type_v: Annotated[CacheType, CHANGES_KV] = Field(
        "f16", description="the type of the cached values", examples=["-ctv"]
    )
    rope_scaling: Annotated[Literal["none", "linear", "yarn"] | None, LOWERED, CHANGES_KV] = Field(
        None, description="how positions are scaled: none, linear or yarn"
    )
    rope_freq_base: Annotated[Factor, CHANGES_KV] = Field(0.0, description="RoPE's base frequency")
    rope_freq_scale: Annotated[Factor, Spelling("--rope-scale", _inverse), CHANGES_KV] = Field(
        0.0, description="scales RoPE's frequencies; --rope-scale is its inverse"
    )
    yarn_orig_ctx: Annotated[TokenCount, CHANGES_KV] = Field(
        0, lt=2**31, description="the context that YaRN extends"
    )
    yarn_ext_factor: YarnFactor = Field(-1.0, description="YaRN's share of extrapolation")
    yarn_attn_factor: YarnFactor = Field(-1.0, description="YaRN's scale for attention")
    yarn_beta_slow: YarnFactor = Field(-1.0, description="YaRN's alpha")
    yarn_beta_fast: YarnFactor = Field(-1.0, description="YaRN's beta")


class ModelSettings(RequestDefaults, Attention, Devices):
    """Declared once, for the flags, the config file, every llama.cpp context and the identity.

    `description` is a flag's help. `examples` and any `Spelling` are llama-server's names for it.
    None asks the worker to fit the value to the machine.
    """

    threads: Threads = Field(None, description="threads in each worker", examples=["-t"])
    threads_batch: Threads = Field(None, description="threads for prompts", examples=["-tb"])
    slots: Annotated[Annotated[Positive, Field(le=MAX_SLOTS)] | None, unset_by("-1", "auto")] = (
        Field(None, description="sequences that a worker holds", examples=["-np", "--parallel"])
    )
    ctx: TokenCount | None = Field(
        None, description="the longest conversation, in tokens", examples=["-c", "--ctx-size"]
    )
    kv_tokens: TokenCount | None = Field(None, description="the size of a worker's pool, in tokens")
    ubatch_size: BatchSize | None = Field(
        None, description="the most tokens that are computed at once", examples=["-ub"]
    )
    batch_size: BatchSize | None = Field(None, description="a limit on that", examples=["-b"])
    draft: Switch = Field(True, description="guess tokens from the conversation's own text")
    template_text: Verbatim | None = Field(
        None,
        description="replaces the model's template: Jinja, or chatml",
        examples=["--chat-template"],
    )
    lora: Annotated[
        list[Adapter], BeforeValidator(adapter_tables), Spelling("--lora-scaled", _scaled_adapters)
    ] = Field([], description="a LoRA adapter; --lora-scaled takes FILE:SCALE")
    lora_init_without_apply: Switch = Field(False, description="use adapters only when asked to")
    embeddings: Switch = Field(False, description="serve embeddings", examples=["--embedding"])
    reranking: Switch = Field(False, description="serve /v1/rerank", examples=["--rerank"])
    pooling: Annotated[Literal["none", "mean", "cls", "last", "rank"], LOWERED] | None = Field(
        None, description="how a text's vectors become one: none, mean, cls, last or rank"
    )

    @field_validator("ctx", "kv_tokens")
    @classmethod
    def _usable_size(cls, tokens: int | None) -> int | None:
        if tokens and not 16 <= tokens < 2**31:
            raise ValueError("must be at least 16 and below 2^31, or 0 to fit the model")
        return tokens or None

    @field_validator("template_text")
    @classmethod
    def _is_jinja(cls, text: str | None) -> str | None:
        if text and word(text) == "chatml":
            return CHATML
        if text and "{{" not in text and "{%" not in text:
            raise ValueError(
                "of llama-server's built-in templates there is only chatml. Leave --chat-template "
                "out for the model's own, or give a Jinja file with --chat-template-file"
            )
        return text

    def conflict(self) -> str | None:
        """Why these cannot work together, with any model."""
        if self.flash_attn == "off" and self.cache_type_v not in ("f32", "f16", "bf16", "f8_e4m3"):
            return (
                f"--cache-type-v {self.cache_type_v} needs flash attention. "
                "Leave out either it or --flash-attn off."
            )
        if self.flash_attn == "off" and self.split_mode == "tensor":
            return "--split-mode tensor needs flash attention. Leave out --flash-attn off."
        return None

    def kv_values(self) -> list[Any]:
        """A setting at its default is left out, so that a new one costs nobody their cache."""
        changed = [
            (name, getattr(self, name))
            for name, field in ModelSettings.model_fields.items()
            if CHANGES_KV in field.metadata and getattr(self, name) != field.default
        ]
        return [self.gpu_layers, *sorted(changed)]


class WorkerSettings(ModelSettings):
    model: Path
    name: str
    cache_dir: Path
    socket: Path | None = None
    host: str = "127.0.0.1"
    port: int = 0
    key: str | None = None
    number: int = 0
    """Which of its model's `workers` this is."""
    workers: int = 1
    gpu_budget: int | None = None
    """For the weights and the caches of all the model's workers. None is the whole of its GPUs."""
    spare_memory: int
    """This worker's share of the RAM that was free before any worker started."""
    cache_ram: int
    cache_disk: int
    chat_template: str | None = None
    drain_seconds: float = 0
    """Zero under a gateway, which drains its requests before it stops its workers."""
    no_alloc: bool = False
    """For a survey: the weights are neither read nor given memory."""
    gpu_shares_ram: bool = False
    """Set by the worker's own plan."""
