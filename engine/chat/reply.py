"""What one reply may contain. Both its parser and its grammar are built from this."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from enum import Enum, auto

from engine.chat.formats import Answer, Thinking, ToolFormat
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
