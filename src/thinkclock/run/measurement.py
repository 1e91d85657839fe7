"""A measurement: the check, then every trial that the run still lacks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from thinkclock.core.tasks import Task
from thinkclock.formats.runs import Record, Run
from thinkclock.models.protocol import Control
from thinkclock.models.replies import Limits
from thinkclock.run.attempts import Attempt, Sampling
from thinkclock.run.check import Check
from thinkclock.run.executors import Executor
from thinkclock.run.grading import Grading
from thinkclock.run.log import Log

SINGLE_STREAM_ATTEMPTS = 2


@dataclass(frozen=True)
class Design:
    """What to measure."""

    tasks: Sequence[Task]
    budgets: tuple[int | str, ...]
    attempts: int
    limits: Limits
    sampling: Sampling
    retry_errors: bool

    def pending(self, run: Run | None) -> Iterator[Attempt]:
        for task, attempt in product(self.tasks, range(self.attempts)):
            key = task.scenario, task.id, attempt
            lacking = tuple(
                budget
                for budget in self.budgets
                if run is None or run.lacks((*key, budget, None), self.retry_errors)
            )
            if lacking:
                stored = run.traces.get(key) if run else None
                yield Attempt(task, attempt, lacking, self.limits, self.sampling, stored)

    def check(self, control: Control | None, probe: bool) -> Check:
        request = self.sampling.request(self.tasks[0].messages, "check")
        return Check(request, self.budgets, self.limits, control, probe)


async def checked_control(log: Log, executor: Executor, check: Check) -> Control:
    """The control that works. A run checks its budgets only once."""
    earlier = log.run.latest.get("check")
    if not earlier or not set(check.budgets) <= set(earlier["budgets"]):
        await executor.run([check], log.append, 1)
    return Control(log.run.latest["check"]["control"])


@dataclass
class Measurement:
    log: Log
    executor: Executor
    grading: Grading
    concurrency: int
    on_trial: Callable[[], None]
    _single_stream_left: int = SINGLE_STREAM_ATTEMPTS

    async def fill(self, design: Design) -> None:
        """The first attempts run alone, to measure the speed that one user would see."""
        jobs = list(design.pending(self.log.run))
        alone, together = jobs[: self._single_stream_left], jobs[self._single_stream_left :]
        self._single_stream_left -= len(alone)
        await self.executor.run(alone, self._store, 1)
        await self.executor.run(together, self._store, self.concurrency)

    def _store(self, record: Record) -> None:
        if record["type"] == "trial":
            self.log.append(record | self.grading.verdict(record))
            self.on_trial()
        else:
            self.log.append(record)
