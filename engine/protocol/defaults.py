"""The settings that stand in for the fields that a request leaves out."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from engine.protocol import options
from engine.protocol.errors import Json
from engine.protocol.options import Count, Probability, Real
from engine.protocol.values import (
    LOWERED,
    Mode,
    Spelling,
    Switch,
    Verbatim,
    json_text,
    listed,
    unset_by,
)

TOKEN_BIAS = re.compile(r"(\d+)([+-].+)")
ESCAPE = re.compile(r"""\\(x[0-9a-fA-F]{2}|[nrt'"\\])""")
TEMPLATE_SETTINGS = {"chat_template_kwargs", "reasoning", "reasoning_effort", "reasoning_preserve"}
# Each has several names in a request, where -1 asks for the default as well.
LIMITS = {"n_predict": options.REPLY_LIMITS, "reasoning_budget": options.THINKING_LIMITS}

Natural = Annotated[Count, Field(ge=0)]


def _unescaped(value: Any) -> list[str]:
    def character(escape: re.Match[str]) -> str:
        return escape[0].encode().decode("unicode_escape")

    return [ESCAPE.sub(character, str(text)) for text in listed(value)]


def _after_none(breakers: Any) -> list[Any]:
    texts = listed(breakers)
    return texts[len(texts) - texts[::-1].index("none") :] if "none" in texts else texts


def _biases(value: Any) -> list[Any]:
    def pair(text: str) -> tuple[int, float | bool]:
        if not (match := TOKEN_BIAS.fullmatch(text.strip())):
            raise ValueError(f"{text!r} is not a token and a bias, such as 15043+1 or 15043-inf")
        return int(match[1]), match[2].lower() not in ("-inf", "-infinity") and float(match[2])

    return [pair(one) if isinstance(one, str) else one for one in listed(value)]


def _default(description: str, *spellings: str) -> Any:
    return Field(None, description=description, examples=list(spellings))


class RequestDefaults(BaseModel, allow_inf_nan=False, defer_build=True):
    """Most have the name of their field in a request. None leaves it to the model."""

    n_predict: Annotated[Count | None, unset_by("-1", "-2")] = _default(
        "the longest reply, in tokens", "-n", "--predict"
    )
    n_keep: Count | None = _default("tokens that trimming a raw prompt keeps", "--keep")
    seed: int | None = _default("the samplers' seed; -1 is a random one", "-s")
    temperature: Real | None = _default("the sampling temperature", "--temp")
    dynatemp_range: Real | None = _default("how far the temperature may vary")
    dynatemp_exponent: Real | None = _default("shapes that variation", "--dynatemp-exp")
    top_k: Count | None = _default("top-k sampling; 0 is off")
    top_p: Probability | None = _default("top-p sampling; 1 is off")
    min_p: Probability | None = _default("min-p sampling; 0 is off")
    typical_p: Probability | None = _default("locally typical sampling; 1 is off", "--typical")
    top_n_sigma: Real | None = _default("top-n-sigma sampling; -1 is off", "--top-nsigma")
    xtc_probability: Probability | None = _default("how often XTC drops the likeliest tokens")
    xtc_threshold: Probability | None = _default("the probability from which XTC drops them")
    repeat_last_n: Count | None = _default("tokens that the penalties look back on")
    repeat_penalty: options.Positive | None = _default("the repetition penalty; 1 is off")
    presence_penalty: Real | None = _default("the presence penalty; 0 is off")
    frequency_penalty: Real | None = _default("the frequency penalty; 0 is off")
    dry_multiplier: Real | None = _default("the DRY penalty; 0 is off")
    dry_base: Real | None = _default("how fast it grows with a repetition's length")
    dry_allowed_length: Natural | None = _default("the longest repetition that DRY allows")
    dry_penalty_last_n: Count | None = _default("tokens that DRY looks back on")
    dry_sequence_breakers: Annotated[
        Annotated[list[Verbatim], BeforeValidator(_after_none), Field(max_length=64)] | None,
        Spelling("--dry-sequence-breaker", _unescaped),
    ] = _default("a text that ends a repetition, or none")
    mirostat: Annotated[int, Field(ge=0, le=2)] | None = _default("Mirostat 1 or 2; 0 is off")
    mirostat_tau: Annotated[Real, Field(ge=0)] | None = _default("its entropy", "--mirostat-ent")
    mirostat_eta: Annotated[Real, Field(ge=0)] | None = _default("its rate", "--mirostat-lr")
    adaptive_target: Annotated[Real, Field(le=1)] | None = _default("adaptive-p's target")
    adaptive_decay: Annotated[float, Field(ge=0, le=0.99)] | None = _default("its decay")
    samplers: Annotated[tuple[str, ...], BeforeValidator(options.sampler_names)] | None = _default(
        "their order: names between semicolons, or letters", "--sampler-seq", "--sampling-seq"
    )
    logit_bias: Annotated[list[tuple[int, Real | bool]], BeforeValidator(_biases)] | None = (
        _default("a token and its bias, such as 15043+1", "-l")
    )
    ignore_eos: Switch | None = _default("never end a reply before its limit")
    stop: Annotated[
        Annotated[list[Verbatim], BeforeValidator(listed)] | None,
        Spelling("-r --reverse-prompt", _unescaped),
    ] = _default("a text that ends a reply")

    chat_template_kwargs: Annotated[Json, BeforeValidator(json_text)] = Field(
        {}, description="variables for the chat template, as a JSON object"
    )
    reasoning: Mode = Field("auto", description="thinking: on, off or auto", examples=["-rea"])
    reasoning_effort: Annotated[str | None, unset_by("default")] = _default(
        "the level that the chat template is given, such as low or high"
    )
    reasoning_preserve: Switch | None = _default("keep earlier turns' thinking in the prompt")
    reasoning_format: (
        Annotated[Literal["auto", "none", "deepseek", "deepseek-legacy"], LOWERED] | None
    ) = _default("none leaves thinking in the content; auto and deepseek set it apart")
    reasoning_budget: Annotated[Count | None, unset_by("-1")] = _default(
        "tokens of thinking; -1 is any number"
    )
    reasoning_budget_message: Verbatim | None = _default("ends thinking that is out of budget")

    @field_validator("chat_template_kwargs")
    @classmethod
    def _thinking_is_a_flag(cls, kwargs: Json) -> Json:
        if not isinstance(kwargs.get("enable_thinking", False), bool):
            raise ValueError("`enable_thinking` must be true or false, without quotes")
        return kwargs

    def completed(self, body: Json) -> Json:
        """The request, with these defaults for what it does not say itself."""
        names = RequestDefaults.model_fields.keys() - TEMPLATE_SETTINGS - LIMITS.keys()
        defaults = {name: getattr(self, name) for name in names if body.get(name) is None}
        for setting, fields in LIMITS.items():
            if all(body.get(field) in (None, -1) for field in fields):
                defaults[fields[0]] = getattr(self, setting)
        asked = body.get("chat_template_kwargs")
        if (variables := self._template_variables(body)) and isinstance(asked, dict | None):
            defaults["chat_template_kwargs"] = variables | (asked or {})
        return body | _given(defaults)

    def _template_variables(self, body: Json) -> Json:
        variables = self.chat_template_kwargs | _given(
            {
                "enable_thinking": {"on": True, "off": False}.get(self.reasoning),
                "reasoning_effort": self.reasoning_effort,
                "preserve_reasoning": self.reasoning_preserve,
            }
        )
        if body.get("reasoning_effort") == "none":
            variables.pop("reasoning_effort", None)
            variables.pop("enable_thinking", None)
        return variables


def _given(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
