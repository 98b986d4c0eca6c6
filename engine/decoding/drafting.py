"""Guesses the next tokens from a conversation's own text, to be verified in the same batch.

Every token is still sampled from the model's real logits. A guess that turns out right only
means that the logits after it are already there, so drafting never changes the distribution.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.decoding.timing import DecodeCost
from engine.tokens import Tokens

LONGEST_MATCH = 16
LONGEST_DRAFT = 24
LEAST_CHANCE = 0.1
MEMORY = 0.98


class Guess(NamedTuple):
    """The text before `position` ends in the same `matched` tokens as the conversation does."""

    position: int
    matched: int


class Drafter:
    def __init__(self) -> None:
        # How often a match of each length foretold the next token. Longer ones do so more often.
        lengths = np.arange(LONGEST_MATCH + 1)
        self._tries = np.full(LONGEST_MATCH + 1, 4.0)
        self._hits = self._tries * lengths / (lengths + 3)

    def follow(self, guess: Guess | None, tokens: Tokens) -> Guess | None:
        """Score `guess` against the newest token, drafted or not, and make the next guess."""
        if guess:
            is_right = tokens[guess.position] == tokens[-1]
            self._tries[guess.matched] = MEMORY * self._tries[guess.matched] + 1
            self._hits[guess.matched] = MEMORY * self._hits[guess.matched] + is_right
            if is_right and guess.matched == LONGEST_MATCH:
                return Guess(guess.position + 1, LONGEST_MATCH)
        return _longest_match(tokens)

    def lengths(
        self, guesses: Sequence[tuple[Guess | None, int, int]], room: int, cost: DecodeCost
    ) -> list[int]:
        """The draft lengths that should give the most tokens a second.

        Each sequence comes as its guess, its length, and the most that it may draft.
        """
        rates = (self._hits / self._tries).tolist()
        options: list[tuple[float, int]] = []
        for sequence, (guess, _, most) in enumerate(guesses):
            chance = 1.0
            for step in range(min(most, LONGEST_DRAFT) if guess else 0):
                assert guess
                chance *= rates[min(guess.matched + step, LONGEST_MATCH)]
                if chance < LEAST_CHANCE:
                    break
                options.append((chance, sequence))
        options.sort(key=lambda option: -option[0])

        size, attended = len(guesses), sum(length for _, length, _ in guesses)
        expected = float(size)
        best_rate, best_count = expected / cost.predict(size, attended), 0
        for count, (chance, sequence) in enumerate(options[:room], 1):
            expected += chance
            attended += guesses[sequence][1]
            rate = expected / cost.predict(size + count, attended)
            if rate > best_rate:
                best_rate, best_count = rate, count
        lengths = [0] * len(guesses)
        for _, sequence in options[:best_count]:
            lengths[sequence] += 1
        return lengths


def draft(guess: Guess, tokens: Tokens, length: int) -> Tokens:
    """What followed the match. Where that reaches the present, the text is looping: repeat it."""
    return np.resize(tokens[guess.position : guess.position + length], length)


def _longest_match(tokens: Tokens) -> Guess | None:
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    guess = None
    for matched in range(1, LONGEST_MATCH + 1):
        if not len(ends):
            break
        guess = Guess(int(ends[-1]) + 1, matched)
        ends = ends[ends >= matched]
        ends = ends[tokens[ends - matched] == tokens[-1 - matched]]
    return guess
