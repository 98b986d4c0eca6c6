"""Speculative decoding as the scheduler sees it: drafts for the replies in a batch."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.protocol.tokens import Run, Tokens
from engine.speculation.costs import DecodeCost
from engine.speculation.ngrams import LEAST_CHANCE, Draftable, Drafter, Guess, draft
from engine.speculation.steady import SteadyDrafts


class Ongoing(NamedTuple):
    slot: int
    tokens: Tokens
    most: int
    """The longest draft that the reply has room for."""


class Proposer:
    def __init__(self, *, on_gpu: bool) -> None:
        self._drafter = Drafter()
        self._steady = SteadyDrafts(self._drafter) if on_gpu else None
        self._cost = DecodeCost()
        self._guesses: dict[int, Guess | None] = {}

    def propose(self, replies: Sequence[Ongoing], room: int) -> list[Tokens]:
        """A draft for each reply, often an empty one, with at most `room` tokens in all."""
        draftables = [Draftable(self._guesses.get(r.slot), len(r.tokens), r.most) for r in replies]
        if self._steady:
            lengths = self._steady.lengths(draftables, room)
        else:
            lengths = self._drafter.lengths(draftables, room, self._cost)
        return [
            draft(self._guesses.get(reply.slot), reply.tokens, length)
            for reply, length in zip(replies, lengths, strict=True)
        ]

    def open(self, reply: Ongoing, room: int, company: int, prefill_speed: float) -> Tokens:
        """A draft to go behind the prompt, where a token costs far less than in a decode step."""
        guess = self._guesses[reply.slot] = self._drafter.open(reply.tokens)
        later = self._cost.predict(company, company * len(reply.tokens)) / company
        break_even = max(LEAST_CHANCE, 1 / prefill_speed / later)
        chances = self._drafter.chances(Draftable(guess, len(reply.tokens), reply.most), break_even)
        return draft(guess, reply.tokens, min(len(chances), room))

    def extend(self, slot: int, tokens: Tokens) -> None:
        """The reply in that slot has grown by the last of `tokens`."""
        self._guesses[slot] = self._drafter.follow(self._guesses.get(slot), tokens)

    def forget(self, slot: int) -> None:
        self._guesses.pop(slot, None)

    def observe(self, runs: Sequence[Run], seconds: float, *, is_decode: bool) -> None:
        size = sum(len(run.tokens) for run in runs)
        if self._steady:
            self._steady.costs.observe(size, seconds)
        elif is_decode:
            self._cost.observe(size, sum(len(run.tokens) * run.start for run in runs), seconds)
