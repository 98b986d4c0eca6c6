"""Turns a reply's bytes into text that is safe to send."""

import codecs


class ReplyText:
    """Holds back half a UTF-8 character, and anything that may grow into a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self.stopped_by: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._initials = {stop[0] for stop in self._stops}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.held = ""
        """A character that the token limit cuts in half is left out."""

    @property
    def is_mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def decode(self, piece: bytes) -> str:
        return self._decoder.decode(piece)

    def release(self) -> str:
        held, self.held = self.held, ""
        return held

    def add(self, text: str) -> str:
        text = self.held + text
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            at, self.stopped_by = min(found)
            self.held = ""
            return text[:at]
        safe = next((at for at in range(len(text)) if self._may_stop(text, at)), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _may_stop(self, text: str, at: int) -> bool:
        return text[at] in self._initials and any(s.startswith(text[at:]) for s in self._stops)
