"""Variable chains: arithmetic that a 360M model gets right only by writing out each step."""

import random
from itertools import pairwise
from string import ascii_lowercase
from typing import NamedTuple

from thinkclock.core.chat import Json, Request
from thinkclock.core.tasks import Task, seed_of

ANSWER_PREFIX = "The answer is"

_STEPS = (3, 6, 4, 7, 5, 8)
"""The lengths of the tasks, in turn. Short and long alternate, so that any count has both."""
_LONGEST_SHORT = 5
_EXAMPLE_STEPS = (4, 9, 2, 6)
_LARGEST_CHANGE = 6
_LARGEST_VALUE = 15
"""Small models make carry errors on larger totals, which would cap the curve for another reason."""


class _Chain(NamedTuple):
    question: str
    working: str
    answer: int


def chains(count: int, seed: int, *, recheck: bool) -> list[Task]:
    """Make `count` tasks, each after the same worked examples.

    With `recheck` the examples go over their work again, which teaches the model to overthink.
    """
    examples = _worked_examples(recheck)
    tasks = []
    for index in range(count):
        steps = _STEPS[index % len(_STEPS)]
        chain = _chain(random.Random(seed_of("chains", seed, index)), steps)
        scenario = "short" if steps <= _LONGEST_SHORT else "long"
        request = Request.of_prompt(chain.question, examples)
        tasks.append(Task(f"t{index:02d}", request, str(chain.answer), scenario))
    return tasks


def _worked_examples(recheck: bool) -> list[Json]:
    """Few-shot turns that teach a model with no reasoning training to think between tags."""
    rng = random.Random(1)
    messages: list[Json] = []
    for steps in _EXAMPLE_STEPS:
        chain = _chain(rng, steps)
        thinking = chain.working
        if recheck:
            thinking += f"So it is {chain.answer}. Let me check.\n"
            for name in ascii_lowercase[1 : steps + 1]:
                thinking += f"Wait, is {name} right? Yes.\n"
        reply = f"<think>\n{thinking}</think>\n{ANSWER_PREFIX} {chain.answer}."
        messages.append({"role": "user", "content": chain.question})
        messages.append({"role": "assistant", "content": reply})
    return messages


def _chain(rng: random.Random, steps: int) -> _Chain:
    """A random chain such as `a = 3`, `b = a + 2`, which asks for its last variable."""
    value = rng.randint(1, 9)
    question = [f"What is {ascii_lowercase[steps]}?", f"a = {value}"]
    working = [f"a = {value}"]
    for previous, name in pairwise(ascii_lowercase[: steps + 1]):
        changes = range(-_LARGEST_CHANGE, _LARGEST_CHANGE + 1)
        change = rng.choice([by for by in changes if by and 1 <= value + by <= _LARGEST_VALUE])
        operation = f"+ {change}" if change > 0 else f"- {-change}"
        question.append(f"{name} = {previous} {operation}")
        working.append(f"{name} = {previous} {operation} = {value} {operation} = {value + change}")
        value += change
    return _Chain("\n".join(question), "\n".join(working) + "\n", value)
