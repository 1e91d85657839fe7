"""How a run is stored."""

import json
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinkclock
from tests.conftest import DATA
from thinkclock.core.reply import Chunk
from thinkclock.formats.runs.packing import pack_chunks, unpack_chunks


@given(st.lists(st.tuples(st.text(), st.integers(0, 500), st.floats(0, 600))))
def test_packed_chunks_come_back_to_the_microsecond(arrivals):
    texts = [text for text, _, _ in arrivals]
    tokens = list(accumulate(count for _, count, _ in arrivals))
    times_s = list(accumulate(gap_s for _, _, gap_s in arrivals))
    chunks = unpack_chunks("".join(texts), pack_chunks(list(map(Chunk, texts, tokens, times_s))))
    assert [(chunk.text, chunk.tokens) for chunk in chunks] == list(zip(texts, tokens, strict=True))
    assert [chunk.at_s for chunk in chunks] == pytest.approx(times_s, abs=1e-6)


def test_thinking_is_stored_once_however_many_budgets_share_it(measure, stored, tmp_path):
    measure("--attempts 1 --count 1")
    assert (tmp_path / "run" / "log.jsonl").read_text().count("t7 ") == 1
    assert [trial["thinking"].count("t7 ") for trial in stored()] == [1, 1, 1, 0]


def test_a_longer_trace_leaves_earlier_trials_their_own_thinking(measure, script, stored):
    measure("--attempts 1 --count 1", "3")
    script.rewrite = lambda chunk: json.loads(json.dumps(chunk).replace('"t1 "', '"ü😀 "'))
    measure("--attempts 1 --count 1", "2,3,4")
    assert [trial["thinking"] for trial in stored()] == ["t1 t2 t3 ", "ü😀 t2 t3 t4 ", "ü😀 t2 "]


def test_half_a_surrogate_pair_is_stored_as_it_came(measure, script, stored):
    script.answer = lambda *_: "7\ud83d"
    measure("--attempts 1 --count 1 --control budget", "3")
    assert stored()[0]["answer"] == "7\ud83d"


@pytest.mark.parametrize("damage", [('"seconds":', '"seconds":"soon","was":'), ('"trial"', '"x"')])
def test_a_line_that_breaks_its_declaration_is_named(measure, cli, tmp_path, damage):
    measure("--attempts 1 --count 1 --control budget", "3")
    log = tmp_path / "run" / "log.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([lines[0], lines[1].replace(*damage), *lines[2:]]))
    assert "line 2 is damaged; remove that line" in cli("plan run").words
    log.write_text("".join([lines[0], *lines[2:]]))
    assert (
        measure("--attempts 1 --count 1 --control budget --json", "3").json["rows"][0]["trials"]
        == 1
    )


@pytest.mark.parametrize("name", ["run-v2", "episodes-v2"])
def test_stored_runs_of_format_version_2_open_whole(name):
    printed = json.loads((DATA / name / "shown.json").read_text())
    rows = thinkclock.show(DATA / name, limit=999).to_dict()["rows"]
    for old, row in zip(printed, rows, strict=True):
        # An episode's turns may gain keys, as the episode itself may.
        for old_turn, turn in zip(old.pop("turns", []), row.get("turns", []), strict=True):
            assert old_turn.items() <= turn.items()
        assert old.items() <= row.items()
    assert thinkclock.plan(DATA / name).budget == 40
