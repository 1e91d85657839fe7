import asyncio

import pytest

from thinkclock import InputError
from thinkclock.core.chat import Request
from thinkclock.core.tasks import FinalAnswer, Task
from thinkclock.tasks import gym
from thinkclock.tasks.chains import chains
from thinkclock.tasks.graders import load_grader


@pytest.mark.parametrize(
    ("grader", "expected", "right", "wrong"),
    [
        ("auto", "42", "So 6 x 7 gives 42.", "42 is too many; it is 41"),
        ("auto", "Paris", "**paris**.", "Not Paris"),
        ("exact", "007", "007", "7"),
        ("exact", "New York", "The answer is New  York.", "York"),
        ("number", "1234", "It costs $1,234.00", "1.234"),
        ("number", "-3", "x = \N{MINUS SIGN}3", "5-3"),
        ("number", "0.5", r"\boxed{\frac{1}{2}} after 3 steps", "0.51"),
        ("number", "12", "The answer is 12, not 13.", "The answer is 13, not 12."),
        ("choice", "B", "A good guess is B", "A) not B"),
        ("choice", "c", "The answer is (C).", "I think D"),
        ("regex", r"^\d{3}$", " 123\n", "1234"),
        (r"regex:<(\d+)>", "5", "<4>, no, <5> 6", "5"),
        ("math", r"\frac{\sqrt{2}}{2}", r"$\frac{1}{\sqrt{2}}$", r"$\sqrt{2}$"),
        ("text", "Earth", "The third planet is the Earth.", "The third planet is not Earth."),
        ("json", '["a", "b"]', '```json\n["a","b"]\n```', "a"),
        ("operator:contains", "cat", "a cat sat", "a dog"),
    ],
)
def test_a_grader_tells_right_from_wrong(grader, expected, right, wrong):
    grade, task = load_grader(grader), Task("t", Request.of_prompt("?"), expected)
    verdicts = [asyncio.run(grade(FinalAnswer(reply), task)).correct for reply in (right, wrong)]
    assert verdicts == [True, False]


@pytest.mark.parametrize(
    ("name", "phrase"), [("numbre", '"number"'), ("regex:(", "not a pattern"), ("no:such", "load")]
)
def test_an_unknown_grader_is_refused(name, phrase):
    with pytest.raises(InputError, match=phrase):
        load_grader(name)


def test_each_chain_has_the_answer_that_running_it_gives():
    for task in chains(60, 3, recheck=True):
        question, *lines = task.request.prompt.splitlines()
        exec("\n".join(lines), values := {})
        assert values[question[-2]] == int(task.answer)


def test_the_two_families_differ_only_in_their_examples():
    checked, plain = (chains(6, 0, recheck=recheck) for recheck in (True, False))
    assert [task.request.prompt for task in checked] == [task.request.prompt for task in plain]
    assert ["Wait" in str(family[0].request.messages) for family in (checked, plain)] == [
        True,
        False,
    ]


def test_reasoning_gym_scores_its_own_tasks():
    pytest.importorskip("reasoning_gym")
    for task in gym.generate("chain_sum", 3, seed=1):
        replies = (f"<answer>{task.answer}</answer>", f"<answer>{task.answer}1</answer>")
        grades = [asyncio.run(gym.grade(FinalAnswer(reply), task)) for reply in replies]
        assert [grade.correct for grade in grades] == [True, False]
