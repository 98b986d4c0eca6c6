from hypothesis import given
from hypothesis import strategies as st

from engine.protocol.tokens import as_tokens
from engine.speculation.costs import DecodeCost
from engine.speculation.ngrams import LONGEST_MATCH, Draftable, Drafter


# These ids are each other's bytes, shifted, so a search over bytes can match between tokens.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=60))
def test_the_guess_follows_the_latest_of_the_longest_matches(tokens):
    matches = [
        (length, end)
        for length in range(1, LONGEST_MATCH + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    guess = Drafter().follow(None, as_tokens(tokens))
    assert (guess and (guess.matched, guess.position)) == max(matches, default=None)


def test_long_drafts_are_tried_when_only_short_ones_have_been_timed():
    cost, drafter, tokens = DecodeCost(), Drafter(), as_tokens([*range(40)] * 2)
    for size, seconds in [(1, 0.007), (2, 0.013)] * 50:
        cost.observe(size, 600 * size, seconds)
    guess = None
    for end in range(45, 80):
        guess = drafter.follow(guess, tokens[:end])

    assert drafter.lengths([Draftable(guess, 600, 100)], 100, cost)[0] > 4
