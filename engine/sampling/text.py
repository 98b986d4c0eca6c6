"""Turns a reply's bytes into text that is safe to send."""

import codecs


class ReplyText:
    """Holds back half a UTF-8 character, and anything that may grow into a stop string."""

    def __init__(self, stops: list[str]) -> None:
        self.stopped_by: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._initials = {stop[0] for stop in self._stops}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, piece: bytes) -> str:
        text = self._held + self._decoder.decode(piece)
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            at, self.stopped_by = min(found)
            self._held = ""
            return text[:at]
        safe = next((at for at in range(len(text)) if self._may_stop(text, at)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back. A character that the token limit cut in half is left out."""
        held, self._held = self._held, ""
        return held

    def _may_stop(self, text: str, at: int) -> bool:
        return text[at] in self._initials and any(s.startswith(text[at:]) for s in self._stops)
