"""Gathers what a parser finds into OpenAI chat deltas."""

from itertools import groupby

from engine.protocol.call_ids import new_call_id
from engine.protocol.errors import Json


class Deltas:
    """Whitespace that only pads a marker is left out: the template writes it again by itself."""

    def __init__(self, *, calls_may_follow: bool, parallel_calls: bool) -> None:
        self.calls = 0
        self._calls_may_follow = calls_may_follow
        self._parallel_calls = parallel_calls
        self._pieces: list[tuple[str | int, str]] = []  # a field or a call's index, and its text
        self._unsent_names: dict[int, str] = {}
        self._padding: dict[str, list[str]] = {"content": [], "reasoning_content": []}

    def content(self, text: str) -> None:
        if self._calls_may_follow:
            self._hold_padding("content", text)
        elif text:
            self._pieces.append(("content", text))

    def reasoning(self, text: str) -> None:
        self._hold_padding("reasoning_content", text)

    def open_call(self, name: str) -> None:
        self._unsent_names[self.calls] = name
        self.calls += 1
        self.arguments("")

    def arguments(self, fragment: str) -> None:
        """More of the latest call. A client that asked for a single call gets only the first."""
        if self._parallel_calls or self.calls == 1:
            self._pieces.append((self.calls - 1, fragment))

    def end(self) -> None:
        if not self.calls and (padding := "".join(self._padding["content"])):
            self._pieces.append(("content", padding))

    def drain(self) -> list[Json]:
        pieces, self._pieces = self._pieces, []
        return [
            self._delta(target, "".join(text for _, text in run))
            for target, run in groupby(pieces, key=lambda piece: piece[0])
        ]

    def _hold_padding(self, field: str, text: str) -> None:
        held = self._padding[field]
        if body := text.rstrip():
            self._pieces.append((field, "".join(held) + body))
            held.clear()
        held.append(text[len(body) :])

    def _delta(self, target: str | int, text: str) -> Json:
        if isinstance(target, str):
            return {target: text}
        call: Json = {"function": {"arguments": text}}
        if name := self._unsent_names.pop(target, None):
            function = {"name": name, "arguments": text}
            call = {"id": new_call_id(), "type": "function", "function": function}
        return {"tool_calls": [{"index": target, **call}]}
