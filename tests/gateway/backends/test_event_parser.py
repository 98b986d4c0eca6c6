"""Reading a server's stream of events."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.backends import client
from gateway.backends.client import BackendError, EventParser

CHUNKS = st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=8), max_size=2))
CUTS = st.lists(st.integers(0, 300))
ASIDES = ["", ": ping", "event: message", "id: 1", "data:", "data: null", "data: [DONE]"]
FRAGMENTS = [b"data:", b"error:", b" ", b"\n", b"\r", b"{", b"}", b"[", b"]", b"1", b"\xff", b'"']


def parse(data, cuts=()):
    parser, bounds = EventParser(), [0, *sorted(cuts), None]
    return [chunk for start, end in pairwise(bounds) for chunk in parser.feed(data[start:end])]


@given(CHUNKS, CUTS, st.sampled_from(["\n", "\r\n"]), st.sampled_from(ASIDES))
def test_chunks_come_out_as_they_went_in_however_the_stream_is_cut(chunks, cuts, newline, aside):
    events = (f"{aside}\ndata: {json.dumps(c, ensure_ascii=False)}\n\n" for c in chunks)
    assert parse("".join(events).replace("\n", newline).encode(), cuts) == chunks


@given(st.lists(st.sampled_from(FRAGMENTS)).map(b"".join), CUTS)
def test_junk_gives_objects_or_a_backend_error(data, cuts):
    try:
        chunks = parse(data, cuts)
    except BackendError:
        return
    assert all(isinstance(chunk, dict) for chunk in chunks)


def test_an_older_servers_error_field_becomes_an_error_chunk():
    assert parse(b'error: {"code": 400}\n\n') == [{"error": {"code": 400}}]


def test_an_event_may_reach_the_size_limit_but_not_pass_it(monkeypatch):
    monkeypatch.setattr(client, "MAX_EVENT_BYTES", 100)
    assert parse(b"data: {}".ljust(100) + b"\n", [50, 100]) == [{}]
    with pytest.raises(BackendError, match="no end"):
        parse(b"data: {}".ljust(101) + b"\n", [50, 101])
