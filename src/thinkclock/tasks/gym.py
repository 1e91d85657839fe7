"""reasoning-gym's families, each with its own scorer."""

from typing import Any

from thinkclock.core.chat import Request
from thinkclock.core.errors import InputError, needs_extra, quoted, suggestion
from thinkclock.core.tasks import FinalAnswer, Grade, Task

NAME = "reasoning-gym"
_INSTRUCTION = "\n\nEnd with the final answer between <answer> and </answer>."
_SEED_SPACING = 1_000_003
"""reasoning-gym seeds task i with seed + i, so seeds that are close would share their tasks."""


def generate(family: str, count: int, seed: int) -> list[Task]:
    """Make `count` tasks of a family. A task's id holds all that it takes to make it again."""
    tasks = []
    for index, entry in enumerate(_dataset(family, count, seed)):
        request = Request.of_prompt(entry["question"] + _INSTRUCTION)
        tasks.append(Task(f"{family}/{seed}/{index}", request, str(entry["answer"]), family))
    return tasks


async def grade(answer: FinalAnswer, task: Task) -> Grade:
    """Whether the family's own scorer gives full marks to what is between the answer tags."""
    family, seed, index = task.id.split("/")
    dataset = _dataset(family, int(index) + 1, int(seed))
    after_opening_tag = answer.text.rpartition("<answer>")[2]
    stated = after_opening_tag.partition("</answer>")[0].strip()
    return Grade(bool(dataset.score_answer(stated, dataset[int(index)]) == 1), stated)


def _dataset(family: str, count: int, seed: int) -> Any:
    with needs_extra(NAME):
        from reasoning_gym.factory import DATASETS, create_dataset
    if family not in DATASETS:
        raise InputError(
            f"`tasks`: {NAME} has no family {quoted(family)}; write one as {NAME}:chain_sum."
            + suggestion(family, DATASETS)
        )
    return create_dataset(family, size=count, seed=seed * _SEED_SPACING)
