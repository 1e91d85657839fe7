"""reasoning-gym's families, each with its own scorer."""

from typing import Any

from thinkclock.core.errors import InputError, quoted, suggestion
from thinkclock.core.extras import needs_extra
from thinkclock.core.tasks import Task

NAME = "reasoning-gym"
_INSTRUCTION = "\n\nEnd with the final answer between <answer> and </answer>."


def generate(family: str, count: int, seed: int) -> list[Task]:
    """A task's id holds all that it takes to make it again."""
    return [
        Task(
            f"{family}/{seed}/{at}", entry["question"] + _INSTRUCTION, str(entry["answer"]), family
        )
        for at, entry in enumerate(_dataset(family, count, seed))
    ]


def grade(answer: str, task: Task) -> bool:
    """Only full marks count."""
    family, seed, at = task.id.split("/")
    dataset = _dataset(family, int(at) + 1, int(seed))
    stated = answer.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    return bool(dataset.score_answer(stated, dataset[int(at)]) == 1)


def _dataset(family: str, count: int, seed: int) -> Any:
    with needs_extra(NAME):
        from reasoning_gym.factory import DATASETS, create_dataset
    if family not in DATASETS:
        raise InputError(
            f"--tasks: {NAME} has no family {quoted(family)}; write one as {NAME}:chain_sum."
            + suggestion(family, DATASETS)
        )
    # It seeds task i with seed + i, so seeds that are close would share tasks.
    return create_dataset(family, size=count, seed=seed * 1_000_003)
