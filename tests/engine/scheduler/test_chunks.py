from hypothesis import given
from hypothesis import strategies as st

from engine.scheduler import chunks


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=8), st.sampled_from([64, 128, 512]))
def test_shares_fit_the_batch_and_leave_whole_tiles_behind(demands, budget):
    shares = chunks.share_out(demands, budget, 512)

    assert shares[0] > 0 and sum(shares) <= min(512, budget + chunks.TILE)
    for demand, share in zip(demands, shares, strict=True):
        assert 0 <= share <= demand
        assert not share or (demand - share) % chunks.TILE == 0
