"""Finds stop strings in a text that comes piece by piece."""

from bisect import bisect_left


class StopScanner:
    def __init__(self, stops: list[str]) -> None:
        self.stopped_by: str | None = None
        self.held = ""
        """The end of the text, which may yet grow into a stop string."""
        self._stops = sorted(filter(None, stops))

    def add(self, piece: str) -> str:
        """The text that is now sure to come before any stop string."""
        text = self.held + piece
        found = [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            at, self.stopped_by = min(found)
            self.held = ""
            return text[:at]
        safe = next((at for at in range(len(text)) if self._may_stop(text[at:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        held, self.held = self.held, ""
        return held

    def _may_stop(self, end: str) -> bool:
        at = bisect_left(self._stops, end)
        return at < len(self._stops) and self._stops[at].startswith(end)
