"""The request fields that steer generation, with llama-server's names and defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    field_validator,
    model_validator,
)

from engine.protocol.errors import Json, RequestError

MAX_MESSAGES = 10_000
MAX_CHOICES = 128
MAX_LOGPROBS = 256
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_GRAMMAR_LENGTH = 256 * 1024
MAX_LOGIT_BIASES = 16384
MAX_BIASED_TEXT_LENGTH = 256

REPLY_LIMITS = ("max_completion_tokens", "max_tokens", "n_predict")
THINKING_LIMITS = ("thinking_budget_tokens", "reasoning_budget_tokens")
SAMPLER_ORDER = (
    "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"
)  # fmt: skip
SAMPLER_LETTERS = dict(zip("edskypmxtai", (*SAMPLER_ORDER, "adaptive_p", "infill"), strict=True))
# Without case, `_` or `-`. Clients still list tail-free sampling, which llama.cpp has dropped.
SAMPLER_SPELLINGS = (
    {name.replace("_", ""): name for name in SAMPLER_LETTERS.values()}
    | dict.fromkeys(("typ", "typical", "typicalp"), "typ_p")
    | {"temp": "temperature", "nucleus": "top_p", "tfs": "", "tfsz": ""}
)
MAX_SAMPLERS = 32

Count = Annotated[int, Field(ge=-1, lt=2**31)]
Real = Annotated[float, Field(ge=-1e6, le=1e6)]
Probability = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(ge=1e-6, le=1e6)]
BiasedText = Annotated[str, Field(max_length=MAX_BIASED_TEXT_LENGTH)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _bias_pairs(value: Any) -> Any:
    """OpenAI sends `{"15043": 1.0}` and llama.cpp's clients `[[15043, 1.0]]`."""
    if not isinstance(value, dict):
        return value
    return [(int(key) if key.isdecimal() else key, bias) for key, bias in value.items()]


def sampler_names(value: Any) -> Any:
    """A string has names between semicolons, as in a GGUF file, or a letter for each sampler."""
    if not isinstance(value, str | list):
        return value
    spelled = value.split(";", MAX_SAMPLERS) if isinstance(value, str) else value
    if len(spelled) > MAX_SAMPLERS:
        raise ValueError(f"at most {MAX_SAMPLERS} of them")
    keys = (str(name).strip().lower().replace("_", "").replace("-", "") for name in spelled)
    names = [SAMPLER_SPELLINGS.get(key) for key in keys]
    if isinstance(value, str) and names == [None] and len(value) <= MAX_SAMPLERS:
        names = ["" if letter == "f" else SAMPLER_LETTERS.get(letter) for letter in value]
    if None in names:
        raise ValueError(f"the samplers are {', '.join(SAMPLER_LETTERS.values())}")
    return [name for name in names if name]


class Fields(BaseModel):
    """The fields of a request that one reader cares about. A null counts as absent."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @classmethod
    def read(cls, *bodies: Json) -> Self:
        """A later body wins over an earlier one."""
        given = {k: v for body in bodies for k, v in body.items() if v is not None}
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise RequestError.invalid(error) from None


class SamplingOptions(Fields):
    seed: int = -1
    temperature: Real = 0.8
    dynatemp_range: Real = 0.0
    dynatemp_exponent: Real = 1.0
    top_k: Count = 40
    top_p: Probability = 0.95
    min_p: Probability = 0.05
    typical_p: Probability = 1.0
    top_n_sigma: Real = -1.0
    xtc_probability: Probability = 0.0
    xtc_threshold: Probability = 0.1
    min_keep: Annotated[Count, Field(ge=0)] = 0
    repeat_last_n: Count = 64
    repeat_penalty: Positive = 1.0
    presence_penalty: Real = 0.0
    frequency_penalty: Real = 0.0
    dry_multiplier: Real = 0.0
    dry_base: Real = 1.75
    dry_allowed_length: Annotated[Count, Field(ge=0)] = 2
    dry_penalty_last_n: Count = 64
    dry_sequence_breakers: Annotated[list[str], Field(max_length=64)] = ["\n", ":", '"', "*"]
    mirostat: Literal[0, 1, 2] = 0
    mirostat_tau: Annotated[Real, Field(ge=0)] = 5.0
    mirostat_eta: Annotated[Real, Field(ge=0)] = 0.1
    adaptive_target: Annotated[Real, Field(le=1)] = -1.0
    adaptive_decay: Annotated[float, Field(ge=0, le=0.99)] = 0.9
    samplers: Annotated[tuple[str, ...], Field(max_length=MAX_SAMPLERS)] = SAMPLER_ORDER
    logit_bias: Annotated[
        list[tuple[BiasedText | int, bool | Real]],
        BeforeValidator(_bias_pairs),
        Field(max_length=MAX_LOGIT_BIASES),
    ] = []
    ignore_eos: bool = False
    grammar: Annotated[str, Field(max_length=MAX_GRAMMAR_LENGTH)] = ""

    @field_validator("samplers", mode="before")
    @classmethod
    def _known_samplers(cls, value: Any) -> Any:
        return sampler_names(value)


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationOptions(SamplingOptions):
    max_tokens: Count = Field(-1, validation_alias=AliasChoices(*REPLY_LIMITS))
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        BeforeValidator(_listed),
        Field(max_length=MAX_STOP_STRINGS),
    ] = []
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    n_probs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    post_sampling_probs: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_progress: bool = False
    return_tokens: bool = False
    timings_per_token: bool = False
    cache_prompt: bool = True
    deterministic: StrictBool = False
    truncation: Literal["auto", "disabled"] = "disabled"
    n_keep: Count = 0
    thinking_budget_tokens: Count = Field(-1, validation_alias=AliasChoices(*THINKING_LIMITS))
    reasoning_budget_message: Annotated[str, Field(max_length=MAX_STOP_LENGTH)] = ""

    @model_validator(mode="after")
    def _logprobs_are_on(self) -> Self:
        if self.top_logprobs and self.logprobs is False:
            raise RequestError("top_logprobs needs logprobs: true", param="top_logprobs")
        return self

    @property
    def alternatives(self) -> int | None:
        """How many runners-up to report with each token's log-probability. None reports nothing."""
        if self.logprobs is False:
            return self.n_probs or None
        return self.top_logprobs if self.logprobs is True else self.logprobs
