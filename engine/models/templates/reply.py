"""What one reply may contain. Both its parser and its grammar are built from this."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from enum import Enum, auto

from engine.models.templates.calls import call_rule, end_rule
from engine.models.templates.formats import Answer, Thinking, ToolFormat
from engine.models.templates.grammars import Writer
from engine.protocol.errors import Json


class Start(Enum):
    """Where the prompt leaves the model."""

    MAY_THINK = auto()
    THINKING = auto()
    ANSWERING = auto()


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    start: Start
    padding: str  # the line break after an opening marker that ends the prompt, if it is left out
    thinking: Thinking | None
    answer: Answer
    splits_thinking: bool  # otherwise it stays in the content, markers and all
    calls: ToolFormat | None  # None when there is no tool to call
    tools: Mapping[str, Json]  # each tool's parameters, by name
    must_call: bool
    parallel_calls: bool
    answer_schema: Json | None

    @property
    def has_channels(self) -> bool:
        return self.answer.opening.startswith("<|channel|>")

    @property
    def is_constrained(self) -> bool:
        return self.must_call or self.answer_schema is not None

    def markers(self) -> str:
        """All the text that gives this reply its structure."""
        texts = [self.calls.markers()] if self.calls else []
        if self.thinking and self.start is not Start.ANSWERING:
            texts += [self.thinking.opening, self.thinking.closing]
        return " ".join([*texts, *astuple(self.answer)])

    def forced_rule(self, writer: Writer, closed_thought: str = "") -> str:
        """Any thinking, and then only calls or an answer in the schema."""
        answer, is_begun, marker = self.answer, self.start is not Start.MAY_THINK, writer.marker
        gap = '" "?' if answer.opening else writer.regex(r" |\n{1,3}") + "?"
        thinking = self.thinking if self.start is not Start.ANSWERING else None
        endings = []
        if spec := self.calls:
            call = call_rule(writer, spec, self.tools)
            more = f"({marker(spec.between)} {call})*" * (spec.parallel and self.parallel_calls)
            endings.append(f"{gap} {marker(spec.begin)} {call} {more} {end_rule(writer, spec)}")
        if self.answer_schema is not None and not self.must_call:
            lead = gap * bool(thinking) + f" ({marker(answer.opening)}){'?' * (not thinking)}"
            endings.append(f"{lead} {writer.json(self.answer_schema)}")
        thought = ""
        if thinking:
            opening, closing = thinking.opening.strip(), thinking.closing.strip()
            thought = closed_thought or writer.text_until(closing)
            if self.start is Start.MAY_THINK:
                thought = f"({gap} {marker(opening)} {thought} | {marker(closing)})?"
        return f"({marker(answer.lead)}){'?' * is_begun} {thought} {writer.either(endings)}"
