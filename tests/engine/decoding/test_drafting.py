from hypothesis import given
from hypothesis import strategies as st

from engine.decoding.drafting import LONGEST_MATCH, Drafter
from engine.tokens import as_tokens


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
