from hypothesis import given
from hypothesis import strategies as st

from engine.protocol.stops import StopScanner

WORDS = st.text("abc", max_size=4)


@given(st.lists(WORDS, max_size=4), st.lists(WORDS, max_size=12))
def test_a_text_in_pieces_is_cut_where_a_stop_string_first_shows(stops, pieces):
    scanner, heard, passed = StopScanner(stops), "", ""
    for piece in pieces:
        heard, passed = heard + piece, passed + scanner.add(piece)
        if found := [(heard.index(stop), stop) for stop in stops if stop and stop in heard]:
            at, stop = min(found)
            assert (passed, scanner.stopped_by) == (heard[:at], stop)
            return
        assert not scanner.held or any(stop.startswith(scanner.held) for stop in stops)
    assert (passed + scanner.release(), scanner.stopped_by) == (heard, None)
