"""A table gives the same trials, warnings and errors, wherever its blocks of rows end."""

import csv
import io
import random

import polars as pl
import pytest

import thinkclock
from thinkclock import InputError
from thinkclock.formats.sources import Reader
from thinkclock.formats.tables import sheets

USUAL_AND_ODD = {
    "model": (["qwen"], ["Qwen", "QWEN.", ""]),
    "budget": (["64", "256"], ["64.0", "High", "lots of it", ""]),
    "attempt": (["1"], ["1.0", ""]),
    "correct": (["true", "0"], [" YES ", "maybe", ""]),
    "seconds": (["2", "1.250"], ["2,5", "1,250", "0.125", "1 250", "nan", ""]),
    "prompt_tokens": (["120"], ["1.5", "many", ""]),
    "deadline": (["5"], ["250ms", "2,5", "0"]),
    "cost": (["1"], ["$2", "0,5", "free"]),
    "ending": ([""], ["brief", "stop"]),
    "error": ([""], ["N/A", "timed out", 'it said "no"', "one\n\ntwo;,\nthree"]),
}


def untidy_rows(rng):
    """A header, and rows with a few oddities, which lie mostly below the search for a header."""
    rows = [
        [str(task), *(rng.choice(usual) for usual, _ in USUAL_AND_ODD.values())]
        for task in range(80)
    ]
    for _ in range(2):
        position, (_, odd) = rng.choice(list(enumerate(USUAL_AND_ODD.values(), start=1)))
        rng.choice(rows[45:])[position] = rng.choice(odd)
    if rng.random() < 0.1:
        rows.append(rng.choice(rows))
    return [["task", *USUAL_AND_ODD], *rows]


def untidy_text(rng):
    rows = untidy_rows(rng)
    rows.insert(rng.randrange(45, 80), rng.choice([[], [""] * 11, [" "] * 20] * 3 + [["short"]]))
    text = io.StringIO()
    csv.writer(text, delimiter=rng.choice(",;\t|")).writerows(rows)
    return text.getvalue() + ('"left open' if rng.random() < 0.1 else "")


def outcome(source):
    try:
        trials = Reader({}).read([source]).trials
    except InputError as error:
        return str(error)
    return trials.frame.rows(), trials.warnings


def use_tiny_blocks(monkeypatch):
    monkeypatch.setattr(sheets, "_BLOCK_CHARACTERS", 150)
    for module in ("formats.tables.records", "formats.trials", "planning.costs", "planning.sweep"):
        monkeypatch.setattr(f"thinkclock.{module}.BLOCK_ROWS", 17)


@pytest.mark.parametrize("seed", range(30))
def test_a_file_reads_the_same_in_tiny_blocks_as_row_by_row(seed, tmp_path, monkeypatch):
    path = tmp_path / "trials.csv"
    path.write_text(untidy_text(random.Random(seed)), newline="")
    with monkeypatch.context() as patch:
        patch.setattr(sheets, "_plain_block", lambda *_: None)
        whole = outcome(path)
    assert outcome(path) == whole
    use_tiny_blocks(monkeypatch)
    assert outcome(path) == whole


@pytest.mark.parametrize("seed", range(10))
def test_a_frame_reads_the_same_in_tiny_blocks(seed, monkeypatch):
    header, *rows = untidy_rows(random.Random(seed))
    frame = pl.DataFrame(rows, header, orient="row")
    whole = outcome(frame)
    use_tiny_blocks(monkeypatch)
    assert outcome(frame) == whole


def test_a_byte_that_is_not_utf_8_is_placed_in_the_whole_file(tmp_path):
    start = b"task,correct\n" + b"a,true\n" * 200_000
    (tmp_path / "trials.csv").write_bytes(start + b"\xe9,true\n")
    assert f"(byte {len(start)})" in outcome(tmp_path / "trials.csv")


def test_a_plan_is_the_same_in_tiny_blocks(monkeypatch):
    rng = random.Random(0)
    frame = pl.DataFrame(
        {
            "scenario": "ab"[task % 2],
            "task": task,
            "budget": budget,
            "correct": rng.random() < 0.7,
            "error": "failed" if rng.random() < 0.05 else None,
            "seconds": rng.uniform(1, 8),
            "prompt_tokens": rng.randrange(500),
            "output_tokens": budget,
        }
        for task in range(40)
        for budget in (64, 256)
        for _ in range(rng.randint(2, 4))
    )
    whole = thinkclock.plan(frame, deadline="2s..9s", price="1,4").to_dict()
    use_tiny_blocks(monkeypatch)
    assert thinkclock.plan(frame, deadline="2s..9s", price="1,4").to_dict() == whole
