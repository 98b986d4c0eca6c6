"""How a model writes its thinking, its answer and its tool calls. `derivation/` finds these."""

import re
from dataclasses import dataclass

from engine.models.templates.arguments import Arguments
from engine.models.templates.scanner import words

CHANNEL_RECIPIENT = " to=functions."


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str
    # Some templates only mention the markers to strip them, so their model may never write any.
    is_certain: bool = True
    empty: str = ""
    """A thought with nothing in it, if the template writes one."""


@dataclass(frozen=True)
class Answer:
    """What stands around the text of a reply. For most models, nothing does."""

    lead: str = ""
    """Begins every reply, before any thinking."""
    opening: str = ""
    closing: str = ""
    before_calls: str = ""
    """Between the text and the calls that follow it."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A reply's calls are `begin`, then each `call` with `between` between them, then `end`.

    In `call`, `$name`, `$id`, `$index` and `$arguments` stand for those parts. `$object` stands for
    a JSON object that holds them, and that templates write as `envelope`.
    """

    call: str
    arguments: Arguments
    begin: str = ""
    between: str = ""
    end: str = ""
    envelope: str = ""
    parallel: bool = True

    @property
    def has_channels(self) -> bool:
        return self.call.startswith(CHANNEL_RECIPIENT)

    @property
    def spellings(self) -> list[str]:
        """The template's, and then those that models write though their templates do not."""
        spelled = self.call.replace("$object", self.envelope)
        if self.has_channels:
            header = f"<|channel|>commentary{CHANNEL_RECIPIENT}$name"
            ways = (" <|constrain|>json", " <|constrain|> json", " json", "")
            return [spelled, *(f"{header}{way}<|message|>$arguments" for way in ways)]
        return [*dict.fromkeys([spelled, re.sub(r',\s*"id": "\$id"', "", spelled)])]

    @property
    def shortcut(self) -> str:
        """A later word of `call` that also starts one, for models that skip the tag around it."""
        match words(steps(self.call)[0]):
            case [_, inner] if not self.begin and re.fullmatch(r"<\w+=", inner):
                return inner
        return ""

    @property
    def triggers(self) -> tuple[str, ...]:
        """The words that turn prose into calls. With none, a call stands where an answer could."""
        return tuple(filter(None, [*words(self.begin + steps(self.call)[0])[:1], self.shortcut]))

    def sure_triggers(self, answer: Answer) -> list[str]:
        """Those that can only begin a call, unless prose mentions them."""
        markers = [m for m in self.triggers[:1] if re.fullmatch(r".*<.+>|\[.+\]", m)]
        return [*filter(None, [self.shortcut, *(m for m in markers if m not in answer.closing)])]

    def markers(self) -> str:
        return " ".join(
            [self.begin, *self.spellings, self.between, self.end, *self.arguments.markers()]
        )


def steps(call: str) -> list[str]:
    """A call's literal texts, which may be empty, with its placeholders between them."""
    return re.split(r"(\$(?:name|id|index|arguments|object))", call)
