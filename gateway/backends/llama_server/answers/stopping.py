"""llama-server looks for stop strings in the thinking too, and does not say which one it found.

So it is told of none. The gateway reads the answer as it comes, and hangs up at the first.
"""

from collections import deque

from engine.protocol.errors import Json
from engine.protocol.stops import StopScanner


class Stopping:
    def __init__(self, stops: list[str], choices: int) -> None:
        self._answers = [_Answer(stops) for _ in range(choices)]

    def edit(self, choice: Json) -> None:
        self._answers[choice["index"]].edit(choice)


class _Answer:
    def __init__(self, stops: list[str]) -> None:
        self._scanner = StopScanner(stops)
        self._heard = self._passed = 0
        self._scores = deque[tuple[int, Json]]()
        """Log-probabilities that wait for their text, each with the place where that begins."""

    def edit(self, choice: Json) -> None:
        delta, scanner = choice["delta"], self._scanner
        heard = delta.get("content") or ""
        if not (heard or scanner.held):
            return
        scored = choice.pop("logprobs", None)
        self._scores.extend((self._heard, score) for score in (scored["content"] if scored else ()))
        delta["content"] = scanner.add(heard)
        is_over = choice["finish_reason"] or "tool_calls" in delta or "reasoning_content" in delta
        if scanner.stopped_by:
            choice |= {"finish_reason": "stop", "stopping_word": scanner.stopped_by}
        elif is_over:
            delta["content"] += scanner.release()
        self._heard += len(heard)
        self._passed += len(delta["content"])
        is_holding = scanner.held or scanner.stopped_by
        due = []
        while self._scores and (self._scores[0][0] < self._passed or not is_holding):
            due.append(self._scores.popleft()[1])
        if due:
            choice["logprobs"] = {"content": due}
