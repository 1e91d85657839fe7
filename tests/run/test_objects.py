"""Python objects wherever a path or a name is taken: tasks, graders, models and policies."""

import asyncio
import gc
import inspect
import json
import sys
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import pandas as pd
import polars as pl
import pytest

import thinkclock
from thinkclock import Answer, End, InputError, Request, Task, Thinking

ROWS = [
    {"question": "say 1", "answer": 1, "accepted": ["1", "one"]},
    {"question": "say 2", "answer": 3, "accepted": ["2"]},
]
TASKS = [
    Task(row["question"], Request.of_prompt(row["question"]), str(row["answer"])) for row in ROWS
]


class Parrot:
    """Thinks for three tokens, and answers with the last word of its prompt."""

    name = "parrot"

    def __init__(self):
        self.calls = 0

    async def stream(self, call):
        self.calls += 1
        for _ in range(3 if call.thought is None else 0):
            yield Thinking("hm ", 1)
        yield Answer(call.request.prompt.split()[-1], 1)
        yield End()


def measure(tasks=ROWS, model=None, **settings):
    usual = {"budgets": [8], "attempts": 1, "check": False}
    return thinkclock.measure(model or Parrot(), tasks=tasks, **usual | settings)


def play(tasks=ROWS, **settings):
    usual = {"budgets": [8], "episodes": 1, "clock": "paused", "check": False}
    return thinkclock.play("desk", Parrot(), tasks=tasks, **usual | settings)


def verdicts(run):
    return run.table.sort("task", "attempt")["correct"].to_list()


def is_accepted(answer, expected, task):
    return answer in task.row["accepted"]


# Tasks


@pytest.mark.parametrize("form", [list, iter, pl.DataFrame, pl.LazyFrame, pd.DataFrame])
def test_rows_in_memory_are_tasks_and_a_grader_sees_all_of_each(form):
    assert verdicts(measure(form(ROWS))) == [True, False]
    assert verdicts(measure(form(ROWS), grader=is_accepted)) == [True, True]


def test_a_hugging_face_data_set_is_tasks_without_the_nulls_that_pad_its_structs():
    from datasets import Dataset

    messages = (
        [{"role": "user", "content": "say 1"}],
        [{"role": "user", "content": "2", "name": "a"}],
    )
    data = Dataset.from_list([{"messages": each, "answer": "1"} for each in messages])
    assert measure(data, dry_run=True).to_dict()["request"]["messages"] == messages[0]


def test_task_objects_are_measured_with_their_rows():
    assert verdicts(measure(TASKS)) == [True, False]
    with_rows = [replace(task, row=row) for task, row in zip(TASKS, ROWS, strict=True)]
    assert verdicts(measure(with_rows, grader=is_accepted)) == [True, True]


def test_settings_in_a_tasks_request_are_not_dropped_silently():
    task = replace(TASKS[0], request=replace(TASKS[0].request, temperature=1))
    assert "own settings are not used" in measure([task]).warnings[0]


def test_only_the_start_of_an_endless_stream_is_read():
    rows = ({"prompt": f"say {number}", "answer": number} for number in count())
    assert verdicts(measure(rows, count=3)) == [True] * 3


def test_a_row_is_the_same_when_it_is_graded_again():
    seen = []
    row = {"prompt": "say 1", "answer": np.int64(1), "cases": (np.arange(2), None), "image": b""}
    grader = lambda answer, expected, task: not seen.append(task.row)  # noqa: E731
    thinkclock.grade(measure([row], grader=grader), grader)
    assert seen[0] == seen[-1] == {"prompt": "say 1", "answer": 1, "cases": [[0, 1], None]}


@pytest.mark.parametrize("name", ["tasks.csv", "tasks.jsonl", "tasks.parquet", "tasks.xlsx"])
def test_a_files_unknown_columns_are_stored_for_a_later_grader(tmp_path, name):
    frame = pl.DataFrame({"prompt": ["say 1", None, "say 2"], "Also right": ["1", None, "3"]})
    writers = {"csv": frame.write_csv, "jsonl": frame.write_ndjson, "xlsx": frame.write_excel}
    writers.get(name.partition(".")[2], frame.write_parquet)(tmp_path / name)
    run = measure(tmp_path / name, grader=lambda answer, expected: False)
    (tmp_path / name).unlink()
    again = thinkclock.grade(run, lambda answer, expected, task: answer == task.row["Also right"])
    assert verdicts(again) == [True, False]


# Graders


async def is_equal_in_time(answer, expected):
    await asyncio.sleep(0)
    return answer == expected


class Within:
    def __init__(self, tolerance):
        self.tolerance = tolerance

    async def __call__(self, answer, expected):
        return abs(int(answer) - int(expected)) <= self.tolerance


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "grader",
    [
        lambda answer, expected: answer == expected,
        lambda answer, expected: is_equal_in_time(answer, expected),
        is_equal_in_time,
        partial(is_equal_in_time),
        Within(0),
        str.__eq__,
    ],
)
def test_any_callable_is_a_grader(grader):
    assert verdicts(measure(grader=grader)) == [True, False]


def test_earlier_trials_are_graded_again_only_if_the_grader_has_changed(tmp_path):
    model = Parrot()
    run = partial(measure, model=model, out=tmp_path / "run")
    assert verdicts(run(grader=Within(1))) == [True, True]
    assert run(grader=Within(1), attempts=2).warnings == []
    calls = model.calls
    changed = run(grader=Within(0), attempts=2)
    assert verdicts(changed) == [True, True, False, False]
    assert "Graded 4 earlier trials again" in changed.warnings[0]
    assert model.calls == calls


def test_an_edited_module_is_noticed_when_its_run_is_extended(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for attempts, verdict in ((1, True), (2, False)):
        (tmp_path / "edited.py").write_text(f"def grade(answer, expected): return {verdict}")
        run = measure(grader="edited:grade", attempts=attempts, out=tmp_path / "run")
        del sys.modules["edited"]
        assert verdicts(run) == [verdict] * 2 * attempts


def test_a_changed_row_is_stored_and_its_task_alone_is_graded_again(tmp_path):
    measure(grader=is_accepted, out=tmp_path / "run")
    run = measure([ROWS[0], ROWS[1] | {"accepted": []}], grader=is_accepted, out=tmp_path / "run")
    assert "Graded 1 earlier trial again" in run.warnings[0]
    assert verdicts(run) == verdicts(thinkclock.grade(run, is_accepted)) == [True, False]


def test_a_grader_that_was_an_object_has_to_be_given_again():
    run = measure(grader=is_accepted)
    for resume in (lambda: thinkclock.grade(run), lambda: measure(out=run)):
        with pytest.raises(InputError, match="<is_accepted> was a Python object"):
            resume()


def test_a_desk_takes_rows_and_a_function_and_says_if_that_has_changed(tmp_path):
    assert verdicts(play(grader=Within(0))) == [False]
    assert verdicts(play(grader=Within(1), out=tmp_path / "run")) == [True]
    assert play(grader=Within(1), out=tmp_path / "run").warnings == []
    assert "grader has changed" in play(grader=Within(0), out=tmp_path / "run").warnings[0]


# Models, policies and folders


def test_a_model_of_ones_own_is_checked_cut_and_named():
    run = measure(budgets=[2, 8], check=True)
    assert sorted(run.table["thinking_tokens"]) == [2, 2, 3, 3]
    assert json.loads((run.path / "config.json").read_text())["model"] == "own:parrot"


def test_a_dry_run_does_not_call_it():
    model = Parrot()
    cost = measure(model=model, dry_run=True, price=(1, 4)).to_dict()
    assert cost["request"]["messages"] == [{"role": "user", "content": "say 1"}]
    assert (cost["rows"][0]["max_cost"] > 0, model.calls) == (True, 0)


def test_a_policy_may_be_a_dict():
    run = play(budgets=None, policy={"steps": [{"from_s": 0, "budget": 2}]})
    [episode] = thinkclock.show(run).to_dict()["rows"]
    assert {turn["budget"] for turn in episode["turns"]} == {2}


def test_a_temporary_run_outlives_its_result():
    path = measure().path
    gc.collect()
    assert thinkclock.plan(path).budget == 8
    assert measure().path != path


def test_measure_async_runs_on_the_callers_loop():
    async def main():
        loop = asyncio.get_running_loop()

        async def is_on_that_loop(answer, expected):
            return asyncio.get_running_loop() is loop

        return await thinkclock.measure_async(
            Parrot(), tasks=ROWS, budgets=[8], attempts=1, grader=is_on_that_loop
        )

    assert verdicts(asyncio.run(main())) == [True, True]
    assert inspect.signature(thinkclock.measure) == inspect.signature(thinkclock.measure_async)


# Objects of the wrong kind


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tasks": 3}, "`tasks` is of the type int"),
        ({"tasks": []}, "`tasks` is empty"),
        ({"tasks": ROWS[0]}, "give a list of rows"),
        ({"tasks": ["say 1"]}, "row 1 is a str"),
        ({"tasks": [{"text": "say 1"}]}, 'no column "prompt"'),
        ({"tasks": [{"prompt": object()}]}, '"prompt" holds an object'),
        ({"tasks": [ROWS[0], {"question": "", "answer": 2}]}, 'row 2: "prompt" is empty'),
        ({"tasks": [TASKS[0], ROWS[0]]}, "item 2 is a dict among Tasks"),
        ({"tasks": [TASKS[0], TASKS[0]]}, "repeats the id"),
        ({"tasks": [replace(TASKS[0], request="say 1")]}, "is no Request"),
        ({"tasks": [replace(TASKS[0], answer=1)]}, "wrong type.*answer"),
        ({"tasks": [replace(TASKS[0], request=Request([]))]}, "no user message"),
        ({"grader": 3}, "`grader` is of the type int"),
        ({"grader": Within}, "`grader` is a class"),
        ({"grader": lambda answer: True}, "fails on its gold"),
        ({"grader": lambda answer, expected, task: task.row["absent"]}, "KeyError"),
        ({"model": 3}, "`model` is of the type int"),
        ({"model": Parrot}, "give an instance"),
        ({"out": 3}, "give a text or a path"),
        ({"budgets": 8}, "`budgets` is of the type int"),
        ({"attempts": 2.5}, "give a whole number"),
        ({"columns": ["answer"]}, "give a dict"),
    ],
)
def test_measure_refuses_an_object_of_the_wrong_kind(settings, words):
    with pytest.raises(InputError, match=words):
        measure(**settings)


@pytest.mark.parametrize(
    "call",
    [
        lambda: play(budgets=None, policy=3),
        lambda: play(tasks=3),
        lambda: play(options="tickets=3"),
        lambda: thinkclock.play([3], Parrot(), budgets=[8]),
        lambda: thinkclock.grade(measure(dry_run=True)),
        lambda: thinkclock.show(None),
    ],
)
def test_the_other_functions_do_too(call):
    with pytest.raises(InputError, match="type"):
        call()
