"""The default grader, on replies as models write them."""

import asyncio
import json
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.samples import ADD, FORMAT
from tests.tasks.replies import RIGHT, WRONG
from thinkclock.core.chat import Request, ToolCall
from thinkclock.core.tasks import FinalAnswer, Task, is_list_of_texts
from thinkclock.tasks.graders import load_grader, maths_process


def grade_of(gold, reply, question="?", **fields):
    fields.setdefault("answer_is_list", is_list_of_texts(gold))
    task = Task("t", Request.of_prompt(question), gold, **fields)
    return graded(FinalAnswer(reply), task)


def graded(answer, task):
    return asyncio.run(load_grader("auto")(answer, task))


@pytest.mark.parametrize("case", RIGHT, ids=lambda case: case[1][:40])
def test_a_right_reply_passes(case):
    grade = grade_of(*case)
    assert grade.correct, grade


@pytest.mark.parametrize("case", WRONG, ids=lambda case: case[1][:40])
def test_a_wrong_reply_fails_however_right_it_looks(case):
    grade = grade_of(*case)
    assert not grade.correct, grade


@given(
    value=st.fractions(-(10**7), 10**7, max_denominator=8),
    frame=st.sampled_from(
        [
            "{}",
            "The answer is **{}**.",
            "## Step 1\nFrom 3 and 4 we go on.\n\n## Step 2\nSo we get {}.",
            "It is \\boxed{{{}}}.\n\n**Check:** 5 + 6 = 11.",
        ]
    ),
)
def test_a_number_is_told_from_its_neighbour_in_any_frame(value, frame):
    reply = frame.format(f"{value.numerator:,}" if value.denominator == 1 else value)
    assert grade_of(str(value), reply).correct
    assert not grade_of(str(value + Fraction(100)), reply).correct


@given(reply=st.text(alphabet="\\{}[]()$*#\n .,:=/^-019aAx√%", max_size=40))
def test_no_reply_breaks_the_graders_that_need_no_algebra(reply):
    for gold in ("Z9Z", "J", '{"z": 1}'):
        assert not grade_of(gold, reply).correct


def test_a_list_that_the_file_had_is_a_choice_of_numbers():
    assert grade_of("[1, 2]", "2", answer_is_list=True).correct
    assert not grade_of("[1, 2]", "2").correct


def test_a_choice_may_be_named_by_its_text():
    choices = ("Lyon", "Paris")
    assert grade_of("B", "The answer is Paris.", choices=choices).correct
    assert not grade_of("B", "The answer is Lyon.", choices=choices).correct


def test_a_letter_within_an_options_text_is_not_a_pick():
    choices = ("Vitamin C", "Vitamin A")
    assert grade_of("A", "It is prevented by **vitamin C**.", choices=choices).correct
    assert not grade_of("A", "Vitamin A", choices=choices).correct


def test_a_reply_that_was_cut_off_in_its_working_has_no_answer():
    task = Task("t", Request.of_prompt("?"), "9")
    grade = graded(FinalAnswer("First 16 - 7 = 9, and then we", is_cut_off=True), task)
    assert (grade.correct, grade.found) == (False, False)


@pytest.mark.parametrize(
    ("thoughts", "correct"), [("let me check: 16 - 3 = 13, and", True), ("I forgot 2, so", False)]
)
def test_an_answer_stands_if_the_reply_was_cut_off_while_only_checking_it(thoughts, correct):
    answer = FinalAnswer(f"The answer is 9. Wait, {thoughts}", is_cut_off=True)
    assert graded(answer, Task("t", Request.of_prompt("?"), "9")).correct == correct


def test_under_a_schema_a_list_is_data():
    task = Task("t", Request([], response_format=FORMAT), '["a", "b"]', answer_is_list=True)
    assert [graded(FinalAnswer(text), task).correct for text in ('["a","b"]', "a")] == [True, False]


FIRST = ToolCall("add", '{"a": 1, "b": 2}')
SECOND = ToolCall("now", "{}")


@pytest.mark.parametrize(
    ("made", "correct"),
    [
        ((SECOND, FIRST), True),
        ((ToolCall("add", '{"b":2.0,"a":1}', "other-id"), ToolCall("now", "")), True),
        ((FIRST,), False),
        ((FIRST, SECOND, SECOND), False),
        ((FIRST, FIRST), False),
        ((ToolCall("add", '{"a": 2, "b": 1}'), SECOND), False),
        ((ToolCall("add", '{"a": 1, "b": 2'), SECOND), False),
        ((), False),
    ],
)
def test_tool_calls_match_in_any_order_and_in_nothing_less(made, correct):
    task = Task("t", Request([], tools=[ADD]), None, tool_calls=(FIRST, SECOND))
    assert graded(FinalAnswer("Calling add.", made), task).correct == correct


def test_a_call_is_wrong_where_the_gold_reply_makes_none():
    task = Task("t", Request([], tools=[ADD]), "3")
    assert not graded(FinalAnswer("3", (FIRST,)), task).correct


def test_algebra_that_would_never_end_is_stopped_and_the_next_reply_is_graded(monkeypatch):
    monkeypatch.setattr(maths_process, "TIME_LIMIT_S", 1.0)
    with pytest.raises(TimeoutError):
        grade_of(r"\sqrt{2}", r"\boxed{9^{9^{9^{9}}}}")
    monkeypatch.undo()
    assert grade_of(r"\sqrt{8}", r"\boxed{2\sqrt{2}}").correct


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("with_box", [True, False])
def test_it_agrees_with_the_labels_on_a_real_models_replies(public, with_box):
    problems = lines_of(public / "gsm8k_test_300.jsonl")
    for row in lines_of(public / "measured_smollm3_replies.jsonl"):
        problem = problems[int(row["task"].removeprefix("gsm8k-"))]
        reply = row["reply"] if with_box else re.sub(r"\\boxed\{(.*?)\}", r"\1", row["reply"])
        task = Task("t", Request.of_prompt(problem["question"]), problem["answer"])
        grade = graded(FinalAnswer(reply, is_cut_off=row["output_tokens"] >= 512), task)
        assert grade.correct == bool(row["correct"]), (row["task"], grade)
