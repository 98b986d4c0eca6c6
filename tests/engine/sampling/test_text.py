from hypothesis import given
from hypothesis import strategies as st

from engine.sampling.text import ReplyText

TEXT = st.text("ab€😀", max_size=30)


@given(TEXT, st.lists(st.text("ab€😀", min_size=2, max_size=4), max_size=1), st.randoms())
def test_however_bytes_are_split_the_text_ends_before_the_stop_string(text, stops, chance):
    data, reply, sent = text.encode(), ReplyText(stops), ""
    while data and not reply.stopped_by:
        cut = chance.randint(1, 5)
        sent += reply.add(reply.decode(data[:cut]))
        data = data[cut:]

    assert sent + reply.held == (text.partition(stops[0])[0] if stops else text)


def test_only_what_could_become_a_stop_string_is_held_back():
    reply = ReplyText(["END"])
    assert [reply.add(piece) for piece in ("the E", "N", "d")] == ["the ", "", "ENd"]
