"""How each family of models writes its thinking and its tool calls, as data."""

import re
import string
from dataclasses import dataclass, replace

from engine.chat.arguments import Arguments
from engine.chat.arguments.braced import BracedArguments
from engine.chat.arguments.plain_json import JsonArguments
from engine.chat.arguments.tagged import TaggedArguments
from engine.chat.scanner import words


@dataclass(frozen=True)
class Thinking:
    sign: str  # in the source of the templates that use it
    opening: str
    closing: str
    before_answer: str = ""
    # Some templates only mention the markers to strip them, so their model may never write any.
    is_certain: bool = True


CHANNELS = Thinking(
    "<|channel|>analysis",
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
)
THINKING = [
    CHANNELS,  # gpt-oss
    Thinking("<|channel>thought", "<|channel>thought\n", "<channel|>"),  # Gemma 4
    Thinking("[/THINK]", "[THINK]", "[/THINK]"),  # Mistral
    Thinking(r"\n</think>\n\n", "<think>\n", "\n</think>\n\n"),  # Qwen
    Thinking(r"'\n<think></think>'", "\n<think>", "</think>\n"),  # GLM 4.5 and 4.6
    Thinking("</think>", "<think>", "</think>", is_certain=False),
]


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A reply's calls are `begin`, then each `call` with `between` between them, then `end`.

    In `call`, `$name`, `$id` and `$arguments` stand for those parts, and `$object` for a JSON
    object that holds them, in whose place grammars and templates write `envelope`.
    """

    call: str
    begin: str = ""
    between: str = ""
    end: str = ""
    arguments: Arguments = JsonArguments()  # noqa: RUF009 - it has no state
    envelope: str = '{"name": "$name", "arguments": $arguments}'
    # Another order of the same parts, which the model prefers to the template's.
    variant: str = ""
    # A later word of `call` that also starts one, for models that skip the words before it.
    shortcut: str = ""
    parallel: bool = True
    ends_thinking: bool = False  # the model may call without closing its thinking

    @property
    def spelled_call(self) -> str:
        return self.call.replace("$object", self.envelope)

    @property
    def call_opening(self) -> str:
        return words(steps(self.call)[0] or "{")[0]

    @property
    def triggers(self) -> tuple[str, ...]:
        """The words that turn prose into calls. With none, only a whole reply can be a call."""
        return tuple(filter(None, [*words(self.begin + steps(self.call)[0])[:1], self.shortcut]))

    def spell(self, name: str, key: str, value: str, call_id: str) -> str:
        """How a reply begins when its first call has one string argument."""
        reply = string.Template(self.begin + self.spelled_call)
        return reply.substitute(name=name, id=call_id, arguments=self.arguments.spell(key, value))

    def markers(self) -> str:
        return " ".join([self.begin, self.call, self.variant, self.end, self.arguments.markers()])


def steps(call: str) -> list[str]:
    """A call's literal texts, which may be empty, with its placeholders between them."""
    return re.split(r"(\$[a-z]+)", call)


HERMES = ToolFormat(call="<tool_call>\n$object\n</tool_call>", between="\n")

QWEN_XML = ToolFormat(
    call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    between="\n",
    arguments=TaggedArguments(
        before_key="<parameter=",
        after_key=">",
        padding="\n",
        after_value="</parameter>",
        after_argument="\n",
    ),
    shortcut="<function=",
    ends_thinking=True,
)

LLAMA_3 = ToolFormat(
    call="$object",
    envelope='{"name": "$name", "parameters": $arguments}',
    between="; ",
    parallel=False,
)

MISTRAL_NEMO = ToolFormat(
    begin="[TOOL_CALLS][",
    call="$object",
    envelope='{"name": "$name", "arguments": $arguments, "id": "$id"}',
    between=", ",
    end="]",
)
MISTRAL_WITH_IDS = ToolFormat(call="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments")
MISTRAL = ToolFormat(call="[TOOL_CALLS]$name[ARGS]$arguments", ends_thinking=True)

GPT_OSS = ToolFormat(
    call=" to=functions.$name<|channel|>commentary json<|message|>$arguments",
    variant="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
    parallel=False,
)

GEMMA_4 = ToolFormat(
    call="<|tool_call>call:$name$arguments<tool_call|>", arguments=BracedArguments('<|"|>')
)

_GLM_TAGS = TaggedArguments(
    before_key="<arg_key>",
    after_key="</arg_key>",
    before_value="<arg_value>",
    after_value="</arg_value>",
)
GLM_4_7 = ToolFormat(call="<tool_call>$name$arguments</tool_call>", arguments=_GLM_TAGS)
GLM_4_5 = ToolFormat(
    call="<tool_call>$name\n$arguments</tool_call>",
    between="\n",
    arguments=replace(_GLM_TAGS, before_value="\n<arg_value>", after_argument="\n"),
)

DEEPSEEK_V3_1 = ToolFormat(
    begin="<｜tool▁calls▁begin｜>",
    call="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_R1 = replace(
    DEEPSEEK_V3_1,
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n"
    "```json\n$arguments\n```<｜tool▁call▁end｜>",
    between="\n",
)
DEEPSEEK_V3_2 = ToolFormat(
    begin="<｜DSML｜function_calls>\n",
    call='<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
    end="</｜DSML｜function_calls>",
    arguments=TaggedArguments(
        before_key='<｜DSML｜parameter name="',
        after_key='"',
        before_value=' string="true">',
        before_json=' string="false">',
        after_value="</｜DSML｜parameter>",
        after_argument="\n",
    ),
)
DEEPSEEK_V4 = replace(DEEPSEEK_V3_2, begin="<｜DSML｜tool_calls>\n", end="</｜DSML｜tool_calls>")

TOOL_FORMATS = [
    HERMES,
    QWEN_XML,
    MISTRAL_NEMO,
    MISTRAL_WITH_IDS,
    MISTRAL,
    GPT_OSS,
    GEMMA_4,
    GLM_4_7,
    GLM_4_5,
    DEEPSEEK_V3_1,
    DEEPSEEK_R1,
    DEEPSEEK_V3_2,
    DEEPSEEK_V4,
    LLAMA_3,  # last, because its call may stand inside another format's markers
]
