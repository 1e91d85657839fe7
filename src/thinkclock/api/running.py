"""What `measure` and `play` share: their tasks, their executor and their event loop."""

import asyncio
import hashlib
import os
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from thinkclock.api.results import FilePath
from thinkclock.core.errors import InputError, check_range, quoted
from thinkclock.core.tasks import Task
from thinkclock.formats.tasks import read_tasks
from thinkclock.models.protocol import Control
from thinkclock.tasks import gym
from thinkclock.tasks.chains import ANSWER_PREFIX, chains

T = TypeVar("T")

FAMILY_COUNT = 20
_CHAINS = {"chains": True, "chains-plain": False}


class TaskSet(NamedTuple):
    tasks: list[Task]
    grader: str = "auto"
    warnings: Sequence[str] = ()
    answer_prefix: str = ""

    def prefix(self, asked: str | None) -> str:
        return self.answer_prefix if asked is None else asked

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii(sorted(map(_content, self.tasks))).encode()).hexdigest()


def _content(task: Task) -> str:
    return ascii((task.id, task.messages, task.answer, task.scenario, task.deadline_s))


def load_tasks(source: FilePath, count: int | None, seed: int) -> TaskSet:
    """A file's first `count` tasks, or `count` of a family."""
    check_range("--count", count, 1, 1_000_000)
    name = str(source)
    if name in _CHAINS:
        return TaskSet(
            chains(count or FAMILY_COUNT, seed, recheck=_CHAINS[name]), answer_prefix=ANSWER_PREFIX
        )
    if name.partition(":")[0] == gym.NAME:
        return TaskSet(gym.generate(name.partition(":")[2], count or FAMILY_COUNT, seed), gym.NAME)
    if not os.path.exists(name):
        raise InputError(
            f"--tasks: {quoted(name, 200)} is not a file or a family; the families are "
            f"{', '.join(_CHAINS)} and {gym.NAME}:NAME."
        )
    tasks, warnings = read_tasks(Path(name))
    return TaskSet(tasks[:count], warnings=warnings)


def control_of(name: str | None) -> Control | None:
    if name not in (None, *Control):
        raise InputError(f"--control is {quoted(name)}; use cut, budget or effort.")
    return Control(name) if name else None


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Run to the end, even in a notebook, whose own event loop is already running."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(work)
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    task = runner.get_loop().create_task(work)
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(runner.get_loop().run_until_complete, task).result()
        finally:
            runner.get_loop().call_soon_threadsafe(task.cancel)
            thread.submit(runner.close)
