"""What one reply may contain. Both its parser and its grammar are built from this."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from engine.chat.formats import CHANNELS, Thinking, ToolFormat
from engine.protocol.errors import Json


class Start(Enum):
    """Where the prompt leaves the model."""

    MAY_THINK = auto()
    THINKING = auto()
    ANSWERING = auto()


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    start: Start
    thinking: Thinking | None
    splits_thinking: bool  # otherwise it stays in the content, markers and all
    calls: ToolFormat | None  # None when there is no tool to call
    tools: Mapping[str, Json]  # each tool's parameters, by name
    must_call: bool
    parallel_calls: bool
    answer_schema: Json | None

    @property
    def has_channels(self) -> bool:
        return self.thinking is CHANNELS

    @property
    def is_constrained(self) -> bool:
        return self.must_call or self.answer_schema is not None

    def markers(self) -> str:
        """All the text that gives this reply its structure."""
        texts = [self.calls.markers()] if self.calls else []
        if self.thinking and self.start is not Start.ANSWERING:
            texts += [self.thinking.opening, self.thinking.closing, self.thinking.before_answer]
        return " ".join(texts)
