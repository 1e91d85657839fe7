"""Variable chains: arithmetic that a 360M model gets right only by writing out each step."""

import random
from itertools import pairwise
from string import ascii_lowercase

from thinkclock.core.tasks import Message, Task, seed_of

ANSWER_PREFIX = "The answer is"

_STEPS = (3, 6, 4, 7, 5, 8)
_EXAMPLE_STEPS = (4, 9, 2, 6)
# Small models make carry errors on larger totals, which would cap the curve for another reason.
_LARGEST = 15


def chains(count: int, seed: int, *, recheck: bool) -> list[Task]:
    """With `recheck`, the examples go over their work again, which induces overthinking."""
    rng = random.Random(1)
    context: list[Message] = []
    for steps in _EXAMPLE_STEPS:
        question, work, value = _chain(rng, steps)
        if recheck:
            work += f"So it is {value}. Let me check.\n"
            work += "".join(
                f"Wait, is {name} right? Yes.\n" for name in ascii_lowercase[1 : steps + 1]
            )
        reply = f"<think>\n{work}</think>\n{ANSWER_PREFIX} {value}."
        context += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    tasks = []
    for index in range(count):
        steps = _STEPS[index % len(_STEPS)]
        question, _, value = _chain(random.Random(seed_of("chains", seed, index)), steps)
        scenario = "short" if steps <= 5 else "long"
        tasks.append(Task(f"t{index:02d}", question, str(value), scenario, context=tuple(context)))
    return tasks


def _chain(rng: random.Random, steps: int) -> tuple[str, str, int]:
    """A question, its working and its answer."""
    value = rng.randint(1, 9)
    question, work = [f"What is {ascii_lowercase[steps]}?", f"a = {value}"], [f"a = {value}"]
    for previous, name in pairwise(ascii_lowercase[: steps + 1]):
        change = rng.choice([by for by in range(-6, 7) if by and 1 <= value + by <= _LARGEST])
        operation = f"{'+' if change > 0 else '-'} {abs(change)}"
        question.append(f"{name} = {previous} {operation}")
        work.append(f"{question[-1]} = {value} {operation} = {value + change}")
        value += change
    return "\n".join(question), "\n".join(work) + "\n", value
