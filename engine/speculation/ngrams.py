"""Guesses the next tokens from a conversation's own text, to be verified in the same batch.

Every token is still sampled from the model's real logits. A guess that turns out right only
means that the logits after it are already there, so drafting never changes the distribution.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from engine.protocol.tokens import NO_TOKENS, Tokens
from engine.speculation.costs import DecodeCost

LONGEST_MATCH = 16
LONGEST_DRAFT = 31
LEAST_CHANCE = 0.1
MEMORY = 0.98


class Guess(NamedTuple):
    """The text before `position` ends in the same `matched` tokens as the conversation does."""

    position: int
    matched: int
    is_opening: bool = False


class Draftable(NamedTuple):
    guess: Guess | None
    context: int
    most: int


class Drafter:
    def __init__(self) -> None:
        # How often a match of each length foretold the next token, within a reply and at its
        # opening. Longer ones do so more often.
        self._rates = [[n / (n + 3) for n in range(LONGEST_MATCH + 1)] for _ in range(2)]
        self._tries = [[4.0] * (LONGEST_MATCH + 1) for _ in range(2)]

    def open(self, prompt: Tokens) -> Guess | None:
        guess = _longest_match(prompt)
        return guess and guess._replace(is_opening=True)

    def follow(self, guess: Guess | None, tokens: Tokens) -> Guess | None:
        """Score `guess` against the newest token, drafted or not, and make the next guess."""
        if guess:
            is_right = tokens.item(guess.position) == tokens.item(-1)
            rates, tries = self._rates[guess.is_opening], self._tries[guess.is_opening]
            tries[guess.matched] = MEMORY * tries[guess.matched] + 1
            rates[guess.matched] += (is_right - rates[guess.matched]) / tries[guess.matched]
            if is_right and guess.matched == LONGEST_MATCH:
                return Guess(guess.position + 1, LONGEST_MATCH)
        return _longest_match(tokens)

    def chances(self, reply: Draftable, least: float = LEAST_CHANCE) -> list[float]:
        """For each token of the draft, the chance that it and all before it are right."""
        guess, chances, chance = reply.guess, [], 1.0
        if guess is None:
            return []
        for step in range(min(reply.most, LONGEST_DRAFT)):
            rates = self._rates[guess.is_opening and not step]
            chance *= rates[min(guess.matched + step, LONGEST_MATCH)]
            if chance < least:
                break
            chances.append(chance)
        return chances

    def options(self, replies: Sequence[Draftable]) -> list[tuple[float, int]]:
        """The chance and the sequence of every token that could be drafted, likeliest first."""
        options = [(c, n) for n, one in enumerate(replies) for c in self.chances(one)]
        return sorted(options, key=lambda option: -option[0])

    def lengths(self, replies: Sequence[Draftable], room: int, cost: DecodeCost) -> list[int]:
        """The draft lengths that should give a decode step the most tokens a second."""
        if not (options := self.options(replies)):
            return [0] * len(replies)
        size, attended = len(replies), sum(reply.context for reply in replies)
        expected = float(size)
        best_rate, best_count = expected / cost.predict(size, attended), 0
        for count, (chance, sequence) in enumerate(options[: max(0, room)], 1):
            expected += chance
            attended += replies[sequence].context
            rate = expected / cost.predict(size + count, attended)
            if rate > best_rate:
                best_rate, best_count = rate, count
        lengths = [0] * len(replies)
        for _, sequence in options[:best_count]:
            lengths[sequence] += 1
        return lengths


def draft(guess: Guess | None, tokens: Tokens, length: int) -> Tokens:
    """What followed the match. Where that reaches the present, the text is looping: repeat it."""
    start = guess.position if guess else len(tokens) - 1  # without a guess, it is only filler
    return np.resize(tokens[start : start + length], length) if length > 0 else NO_TOKENS


def _longest_match(tokens: Tokens) -> Guess | None:
    """The latest of the longest. Each search goes on from where the one before it stopped."""
    data, width = tokens.tobytes(), tokens.itemsize
    end, guess = len(data) - width, None
    for matched in range(1, LONGEST_MATCH + 1):
        ending = data[-matched * width :]
        while (start := data.rfind(ending, 0, end)) > 0 and start % width:
            end = start + len(ending) - 1
        if start < 0:
            break
        end = start + len(ending)
        guess = Guess(end // width, matched)
    return guess
