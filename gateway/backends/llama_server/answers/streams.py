"""A chat's stream, for replies that the gateway edits as they come."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from engine.protocol.errors import Json
from gateway.backends.client import BackendError

HEAD = ("id", "object", "created", "model", "system_fingerprint")


class EditedStream:
    """Counts by the timings that come with each token, since a hang-up forfeits the usage."""

    def __init__(
        self, edits: list[Callable[[Json], None]], choices: int, *, keeps_timings: bool
    ) -> None:
        self.was_stopped = False
        """The server knows nothing of that, and goes on."""
        self._edits = edits
        self._choices = choices
        self._keeps_timings = keeps_timings
        self._index = 0
        self._finished: set[int] = set()
        self._costs: dict[int, Json] = {}

    @property
    def is_complete(self) -> bool:
        return len(self._costs) == self._choices

    def chunks(self, chunk: Json) -> Iterator[Json]:
        if self.is_complete:
            return
        timings = chunk.get("timings") if self._keeps_timings else chunk.pop("timings", None)
        # A chunk without a choice has the totals of the one that has just finished.
        for choice in chunk["choices"]:
            self._index = choice["index"]
            if self._index not in self._finished:
                self._edit(choice)
                yield chunk
        if timings and self._index in self._finished:
            self._costs.setdefault(self._index, timings)
        if self.is_complete:
            yield _head(chunk) | {"choices": []} | self._totals()

    def _edit(self, choice: Json) -> None:
        for edit in self._edits:
            edit(choice)
        if choice["finish_reason"]:
            self._finished.add(self._index)
            self.was_stopped |= "stopping_word" in choice

    def _totals(self) -> Json:
        """The other choices begin as copies of the first, so the prompt counts once."""
        first = self._costs[0]
        prompt = first["cache_n"] + first["prompt_n"]
        generated = sum(timings["predicted_n"] for timings in self._costs.values())
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": first["cache_n"]},
        }
        return {"usage": usage, "timings": first | {"predicted_n": generated}}


class WholeReply:
    """What the chunks of an `EditedStream` add up to."""

    def __init__(self) -> None:
        self._choices: dict[int, _WholeChoice] = {}
        self._last: Json = {}

    def add(self, chunk: Json) -> None:
        self._last = chunk
        for choice in chunk["choices"]:
            if choice["index"] not in self._choices:
                self._choices[choice["index"]] = _WholeChoice()
            self._choices[choice["index"]].add(choice)

    def body(self) -> Json:
        if "usage" not in self._last:
            raise BackendError("its stream ended early")
        choices = [{"index": n} | self._choices[n].body() for n in sorted(self._choices)]
        return self._last | {"object": "chat.completion", "choices": choices}


@dataclass
class _WholeChoice:
    deltas: list[Json] = field(default_factory=list)
    scores: list[Json] = field(default_factory=list)
    ending: Json = field(default_factory=dict)

    def add(self, choice: Json) -> None:
        self.deltas.append(choice["delta"])
        self.scores += choice["logprobs"]["content"] if choice.get("logprobs") else ()
        if choice["finish_reason"]:
            self.ending = {k: choice[k] for k in ("finish_reason", "stopping_word") if k in choice}

    def body(self) -> Json:
        message: Json = {"role": "assistant", "content": self._joined("content")}
        if thinking := self._joined("reasoning_content"):
            message["reasoning_content"] = thinking
        if calls := self._calls():
            message |= {"content": message["content"] or None, "tool_calls": calls}
        scores = {"content": self.scores} if self.scores else None
        return {"message": message, "logprobs": scores} | self.ending

    def _joined(self, key: str) -> str:
        return "".join(delta.get(key) or "" for delta in self.deltas)

    def _calls(self) -> list[Json]:
        parts: dict[int, list[Json]] = {}
        for part in (part for delta in self.deltas for part in delta.get("tool_calls", ())):
            parts.setdefault(part["index"], []).append(part)
        return [*map(_whole_call, parts.values())]


def _whole_call(parts: list[Json]) -> Json:
    """The id or the name may come late, or again when it has grown."""
    functions = [part.get("function", {}) for part in parts]
    name = next((f["name"] for f in reversed(functions) if f.get("name")), "")
    call_id = next((part["id"] for part in reversed(parts) if part.get("id")), "")
    arguments = "".join(function.get("arguments", "") for function in functions)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _head(chunk: Json) -> Json:
    return {key: chunk[key] for key in HEAD if key in chunk}
