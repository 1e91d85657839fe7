"""Server-sent events, as the bytes of a connection bring them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinkclock.models.chat_stream import EventReader


@given(
    texts=st.lists(st.text(), max_size=5),
    newline=st.sampled_from(["\n", "\r\n"]),
    space=st.sampled_from(["", " "]),
    size=st.integers(1, 40),
)
def test_the_events_are_the_same_however_the_bytes_are_cut(texts, newline, space, size):
    events = [{"content": text} for text in texts]
    lines = [": a comment", ""]
    for event in events:
        lines += ["event: chunk", f"data:{space}{json.dumps(event, ensure_ascii=False)}", ""]
    lines += [f"data:{space}[DONE]", "", ""]
    sent = newline.join(lines).encode()

    reader = EventReader()
    pieces = [sent[start : start + size] for start in range(0, len(sent), size)]
    assert [event for piece in pieces for event in reader.feed(piece)] == events
    assert reader.is_done


def test_what_only_pythons_json_writes_is_read():
    event = {"logprob": float("-inf"), "content": "\ud83d"}
    assert EventReader().feed(f"data: {json.dumps(event)}\n\n".encode()) == [event]


def test_an_event_that_never_ends_is_given_up():
    with pytest.raises(ValueError, match="does not end"):
        EventReader().feed(b"data: " + b"x" * 17_000_000)
