import json

import pandas as pd
import polars as pl
import pytest

from thinkclock import plan


def trials(results, **constant):
    """From {budget: "1101"}: one character for each task, with one attempt."""
    rows = [
        {"task": task, "budget": str(budget), "correct": mark, **constant}
        for budget, marks in results.items()
        for task, mark in enumerate(marks)
        if mark != " "
    ]
    return pl.DataFrame(rows)


def warned(result, phrase):
    return any(phrase in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("deadline", "budget", "score"), [("4s", 96, 0.3810), ("5s", 128, 0.5714), ("6s", 160, 0.6905)]
)
def test_measured_optimum_moves_with_the_deadline(smollm2, deadline, budget, score):
    best = plan(smollm2, deadline=deadline).to_dict()["best"][0]
    assert (best["budget"], round(best["pass_k"], 4)) == (budget, score)


def test_the_clock_reverses_the_best_effort(public):
    result = plan(public / "effort_nonobench_gpt-oss-120b.csv", deadline="1m", clock="paused,wall")
    overall = pl.col("scenario").is_null()
    assert result.best.filter(overall)["budget"].to_list() == ["high", "low"]
    assert (result.table.filter(overall)["pass_k"] * 30).to_list() == pytest.approx([9, 11, 9, 1])


def test_published_tau_bench_figures(public):
    rows = pl.DataFrame(json.loads((public / "taubench_gpt-4o-airline.json").read_text()))
    names = {"task": "task_id", "correct": "reward", "attempt": "trial"}
    scores = [plan(rows, columns=names, k=k).best["pass_k"][0] for k in (1, 2, 3, 4)]
    assert [round(score, 3) for score in scores] == [0.42, 0.273, 0.22, 0.2]


def test_tasks_with_too_few_attempts_are_left_out_of_their_row(public):
    result = plan(public / "budget_deepscaler_aime24.csv", k=3)
    assert result.table["tasks"].to_list() == [30, 30, 30, 30, 12]
    assert result.table["pass_k"][:4].to_list() == pytest.approx([0, 0, 4 / 30, 0.2])
    assert warned(result, "18 tasks with fewer than 3")


def test_formats_frames_and_row_order_give_one_result(smollm2, tmp_path):
    frame = pl.read_csv(smollm2).sample(fraction=1, shuffle=True, seed=0)
    frame.write_parquet(tmp_path / "t.parquet")
    frame.write_ndjson(tmp_path / "t.jsonl")
    expected = plan(smollm2, deadline=5).best
    for source in (frame, pd.read_csv(smollm2), tmp_path / "t.parquet", tmp_path / "t.jsonl"):
        assert plan(source, deadline="5s").best.equals(expected)


def test_failures_have_one_cause_each(write):
    text = "task,correct,seconds,answered,error\na,1,1,,\nb,1,9,,\nc,0,9,,\nd,0,1,no,\ne,,,,503\n"
    row = plan(write(text), deadline="5s").to_dict()["rows"][0]
    causes = [row[key] for key in ("pass_1", "late", "wrong", "no_answer", "error")]
    assert causes == pytest.approx([0.2] * 5)


def test_a_tie_goes_to_the_smaller_budget():
    result = plan(trials({"high": "110", "low": "011", "medium": "101"}))
    assert result.budget == "low"
    assert warned(result, "flat")


def test_budgets_are_compared_on_shared_tasks():
    result = plan(trials({64: "1110000", 128: "110    "}))
    assert result.budget == 64
    assert warned(result, "leaves out 4")


def test_models_compete_as_pairs():
    small = trials({64: "1100", 128: "1110"}, model="small", seconds=1)
    large = trials({64: "1111", 128: "1111"}, model="large", seconds=9)
    best = plan([small, large], deadline="5s", clock="paused,wall").best
    assert best.select("model", "budget").rows() == [("large", 64), ("small", 128)]


def test_edges_and_hopeless_deadlines_are_named():
    rising = trials({64: "0" * 20, 128: "1" * 20}, seconds=2)
    assert warned(plan(rising), "the largest budget tried")
    assert warned(plan(rising, deadline="1s"), "Nothing is on time")
    assert not plan(trials({64: "0" * 20, "unlimited": "1" * 20})).warnings


def test_a_scenario_that_the_best_fails_is_named():
    chat = trials({64: "1" * 10, 512: "1" * 10}, scenario="chat")
    search = trials({64: "0" * 30, 512: "1" * 30}, scenario="search")
    result = plan([chat, search], deadline={"chat": "2s", "search": "30s"}, latency="20ms")
    assert result.best["budget"].to_list() == [512, 64, 512]
    assert warned(result, 'bad for scenario "chat"')


def test_a_flag_overrides_a_tasks_own_deadline(write):
    path = write("task,correct,seconds,deadline\na,1,2,1\nb,1,2,3000ms\n")
    assert plan(path).best["pass_k"][0] == 0.5
    assert plan(path, deadline="2s").best["pass_k"][0] == 1


def test_an_unknown_count_is_never_free(write):
    result = plan(write("task,correct,output_tokens\na,1,5\nb,1,\n"), deadline=9, clock="token")
    assert result.best["pass_k"][0] == 0.5
    assert warned(result, "unknown")


def test_the_source_of_tokens_is_stated():
    result = plan(trials({64: "1", 640: "1"}), deadline="2s", clock="token")
    assert result.table["pass_k"].to_list() == [1, 0]
    assert "Tokens are taken from the budget." in result.to_dict()["notes"]


def test_task_ids_are_text(write):
    assert plan(write("task,correct\n007,1\n7,0\n")).table["tasks"][0] == 2
