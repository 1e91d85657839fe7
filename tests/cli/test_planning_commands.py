import os
import subprocess
import sys

import polars as pl
import pytest

import thinkclock
from tests.conftest import COMMAND, DATA
from thinkclock.run.race import TRACES

GOOD = "task,scenario,correct,seconds\na,chat,1,1\nb,search,0,2\n"


@pytest.mark.parametrize(
    ("text", "flags", "phrases"),
    [
        ("task,corect\na,1\n", "", ['no column "correct"', 'Did you mean "corect"', "--column"]),
        ("task,correct\na,1\nb,maybe\n", "", ['row 3: "correct" is "maybe"', "pass/fail"]),
        ("task,correct\na,0.5\n", "", ["row 2", "true/false"]),
        ("task,correct\na,\n", "", ["row 2", "empty"]),
        ("task,correct,seconds\na,1,-1\n", "", ['row 2: "seconds"', "0 or more"]),
        ("task,correct,seconds\na,1,NaN\n", "", ['row 2: "seconds"', "leave it empty"]),
        ("task,attempt,correct\na,0,1\na,0,0\n", "", ["row 3 is a duplicate", "row 2"]),
        ("task,budget,correct\na,1,1\nb,,1\n", "", ["row 3", '"budget" is empty']),
        ("task,correct\n", "", ["trials.csv has no rows"]),
        ("", "", ["trials.csv has no rows"]),
        (GOOD, "--deadline 12s..2s", ["--deadline", "reversed", "2s..12s"]),
        (GOOD, "--deadline 5s --latency 20", ["--latency", "20ms"]),
        (GOOD, "--clock sundial", ["--clock", "paused, wall"]),
        (GOOD, "--clock wall", ["needs a deadline"]),
        (GOOD, "--deadline chta=3s", ['"chta"', 'Did you mean "chat"']),
        (GOOD, "--deadline chat=3s", ['"search"', "--deadline search=5s"]),
        (GOOD, "--deadline 5s --deadline 6s", ["twice"]),
        (GOOD, "--deadline 5s --clock token", ['"output_tokens"', "--column"]),
        ("task,correct\na,1\n", "--deadline 5s", ['"seconds"', "--latency"]),
        (GOOD, "-k 0", ["-k is 0"]),
        (GOOD, "--column right=correct", ['"right" is not a trials column']),
    ],
)
def test_bad_input_names_the_place_and_the_remedy(cli, write, text, flags, phrases):
    outcome = cli(f"plan {flags}", write(text))
    assert (outcome.code, outcome.out) == (2, "")
    assert all(phrase in outcome.err for phrase in phrases), outcome.err


def test_json_follows_the_contract(cli, smollm2):
    document = cli("plan --json --deadline 5s --clock wall,token --latency 20ms", smollm2).json
    keys = {"clock", "latency_s", "model", "scenario", "budget", "pass_k"}
    assert document["k"] == 3
    assert keys | {"tasks", "pass_1", "low", "high"} <= set(document["rows"][0])
    assert keys | {"ties"} <= set(document["best"][0])
    clocks = {(row["clock"], row["latency_s"]) for row in document["rows"]}
    assert clocks == {("wall", 0.02), ("token:64", None)}


@pytest.mark.parametrize("flags", ["", "--steps 5", "--latency 5ms,10ms,20ms,30ms,40ms,60ms,80ms"])
def test_the_answer_comes_first_and_fits_80_columns(cli, smollm2, flags):
    outcome = cli(f"plan --deadline 5s {flags}", smollm2)
    headline = "The best budget within 5 s depends" if "ms" in flags else "Use a budget of"
    assert outcome.out.startswith(headline)
    assert max(map(len, outcome.out.splitlines())) <= 80
    assert "…" not in outcome.out


def test_simulate_has_no_intervals(cli):
    document = cli("simulate --curve saturating:192 --deadline 2s..12s --latency 20ms --json").json
    assert document["best"][0]["budget"] == 318
    assert {row["low"] for row in document["rows"]} == {None}


def test_the_demo_draws_its_chart_and_says_what_is_modelled(cli, tmp_path):
    words = cli("demo").words
    assert ("Recorded: 64 traces" in words, "Modelled: A server" in words) == (True, True)
    for name in ("race.png", "chart.png"):
        assert (tmp_path / "thinkclock-demo" / name).read_bytes().startswith(b"\x89PNG")


def test_the_demos_baselines_are_those_of_its_traces():
    race = thinkclock.demo().to_dict()["race"]
    timeout, fixed, by_deadline, governed = race["ways"]
    assert timeout["right"] < fixed["right"] < governed["right"]
    assert fixed["right"] == max(each["right"] for each in race["fixed_budgets"])
    assert by_deadline["right"] > fixed["right"]
    assert governed["late"] <= 0.05 * race["requests"]
    # With thinking off, nothing is late, so its score is that of the recorded answers.
    recorded = pl.read_csv(TRACES).filter(thinking_tokens=0)["correct"].mean()
    assert race["fixed_budgets"][0]["right"] / race["requests"] == pytest.approx(recorded, abs=0.05)


def imported_by(*arguments):
    """The names of the modules that a fresh Python imports, when it is given these arguments."""
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_imports_nothing_heavy(flag):
    imported = imported_by("-m", "thinkclock", flag)
    assert "typer" in imported
    assert not imported & {"numpy", "scipy", "polars", "vl_convert", "torch", "openai"}


def test_the_chart_library_is_imported_only_to_draw(smollm2, tmp_path):
    planning = ["-m", "thinkclock", "plan", smollm2, "--deadline", "5s"]
    in_python = "import thinkclock; result = thinkclock.demo(); print(result, result.chart)"
    assert "vl_convert" not in imported_by("-c", in_python)
    assert "vl_convert" not in imported_by(*planning, "--csv", tmp_path / "table.csv")
    assert "vl_convert" in imported_by(*planning, "--chart", tmp_path / "chart.svg")


@pytest.fixture
def closed_pipe():
    """The writing end of a pipe whose reader has gone, as after `| head -1`."""
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


PLAN = ["plan", str(DATA / "measured_smollm2.csv"), "--deadline", "5s"]
SAVE = ["--report", "r.html", "--chart", "c.svg", "--csv", "t.csv"]
SAVED = {"r.html", "c.svg", "t.csv"}


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ([*PLAN, *SAVE, "--save", "p.json"], SAVED | {"p.json"}),
        (["simulate", "--curve", "saturating:192", "--json", "--csv", "t.csv"], {"t.csv"}),
        (["reproduce", "--out", "."], {"study.json", "study.csv", "latency.png", "latency.svg"}),
        (["demo", "--out", "."], {"report.html", "race.png", "chart.png", "trials.csv"}),
    ],
    ids=["plan", "simulate", "reproduce", "demo"],
)
def test_files_are_saved_though_nobody_reads_the_output(closed_pipe, tmp_path, arguments, files):
    command = [*COMMAND, *arguments]
    done = subprocess.run(command, cwd=tmp_path, stdout=closed_pipe, stderr=subprocess.PIPE)
    assert {path.name for path in tmp_path.iterdir()} == files
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(("required", "code"), [("0.5", 0), ("0.9", 1)])
def test_the_exit_code_holds_though_both_streams_are_closed(closed_pipe, tmp_path, required, code):
    command = [*COMMAND, *PLAN, "--require", required, "--save", "p.json", "--csv", "t.csv"]
    done = subprocess.run(command, cwd=tmp_path, stdout=closed_pipe, stderr=closed_pipe)
    assert {path.name for path in tmp_path.iterdir()} == {"p.json", "t.csv"}
    assert done.returncode == code
