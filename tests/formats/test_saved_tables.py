"""A table as people save it gives what the clean file gives."""

import csv
import gzip
import io

import pandas as pd
import pytest
import xlsxwriter

import thinkclock
from thinkclock.formats.deadlines import read_observed
from thinkclock.formats.tasks import read_tasks

TABLES = {
    "trials": (
        "task,budget,correct,seconds\n007,64,true,1.5\n7,64,false,0.5\n007,256,true,2.75\n7,256,true,1.25\n",
        lambda path: thinkclock.plan(path, deadline="1s..3s").to_dict(),
    ),
    "tasks": (
        "id,prompt,answer,deadline\na,Half of 5?,2.5,1.5\nb,Capital of Peru?,Lima,3\n",
        lambda path: read_tasks(path).tasks,
    ),
    "deadlines": (
        "request,deadline\na,1.5\nb,2.25\n",
        lambda path: list(read_observed(path).seconds),
    ),
}


def header_in_capitals(text):
    header, _, body = text.partition("\n")
    return f"{header.upper()}\n{body.replace('true', 'TRUE')}"


def workbook(text):
    with xlsxwriter.Workbook(content := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "March results")
        for row, cells in enumerate(csv.reader(text.splitlines()), start=2):
            sheet.write_row(
                row, 0, [float(c) if c[0] in "123456" or "." in c else c for c in cells]
            )
    return content.getvalue()


SAVED = {
    "semicolons.csv": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs.csv": lambda text: text.replace(",", "\t"),
    "windows.csv": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "title.csv": lambda text: "Results, March\n\n" + text,
    "gaps.csv": lambda text: text.replace("\n", "\n\n,\n"),
    "capitals.csv": header_in_capitals,
    "padded.csv": lambda text: text.replace(",", " ,  "),
    "index.csv": lambda text: pd.read_csv(io.StringIO(text), dtype=str).to_csv(),
    "floats.csv": lambda text: text.replace(",256,", ",256.0,"),
    "book.xlsx": workbook,
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("kind", TABLES)
def test_it_reads_as_the_clean_file(write, kind, name):
    text, read = TABLES[kind]
    assert read(write(SAVED[name](text), name)) == read(write(text, "clean.csv"))


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ('task,correct,output_tokens\na,1,"1,024"\n', "thousands separator"),
        ("task,correct,seconds\na,1,1,5\n", "found 4 cells"),
        ("task,correct,Correct\na,1,0\n", "two columns"),
        ("task,correct\né,1\n".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(cli, write, text, phrase):
    assert phrase in cli("plan", write(text)).err


def test_a_near_miss_gets_a_suggestion(cli, write):
    assert 'Did you mean "budget"' in cli("plan", write("task,correct,budgte\na,1,2\n")).err


def test_a_workbook_with_a_stray_cell_in_its_far_corner_is_refused(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "trials.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["task", "a"])
        sheet.write_column("B1", ["correct", "true"])
        sheet.write("XFD1048576", "x")
    with pytest.raises(thinkclock.InputError, match="column XFD and row 1,048,576"):
        thinkclock.plan(tmp_path / "trials.xlsx")


def test_a_small_file_that_unpacks_to_a_huge_one_is_refused(write):
    packed = gzip.compress(b"task,correct\n") + gzip.compress(b"a,true\n" * 2**20) * 128
    with pytest.raises(thinkclock.InputError, match="over 200 times its size"):
        thinkclock.plan(write(packed, "trials.csv.gz"))


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ("512,true,,0,500,0.01", "seconds"),
        ("512,true,,2,500,0", "cost"),
        ("512,true,,9,0,0.01", "output_tokens"),
        ("high,true,,,0,0.01", "output_tokens"),
        ("0,true,,0,0,0", None),
        ("512,,timeout,9,0,0", None),
    ],
)
def test_a_zero_that_the_rest_of_its_row_contradicts_is_warned_of(write, row, column):
    table = write(f"task,budget,correct,error,seconds,output_tokens,cost\na,{row}\n")
    notices = thinkclock.plan(table).notices
    found = [each["figures"]["figure"] for each in notices if each["code"] == "impossible_figure"]
    assert [figure.split('"')[1] for figure in found] == ([column] if column else [])


def test_a_figure_that_cannot_be_true_is_warned_of(write):
    table = write("task,correct,thinking_tokens,output_tokens\na,true,900,20\n", "trials.csv")
    assert "impossible_figure" in [notice["code"] for notice in thinkclock.plan(table).notices]
