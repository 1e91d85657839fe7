"""A measurement: the check, then every trial that the run still lacks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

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
        trials, traces = (run.trials, run.traces) if run else ({}, {})
        for task in self.tasks:
            for attempt in range(self.attempts):
                key = task.scenario, task.id, attempt
                stored = {budget: trials.get((*key, budget, None)) for budget in self.budgets}
                lacking = tuple(
                    budget
                    for budget, trial in stored.items()
                    if trial is None or (self.retry_errors and trial["error"])
                )
                if lacking:
                    yield Attempt(
                        task, attempt, lacking, self.limits, self.sampling, traces.get(key)
                    )

    def check(self, control: Control | None, probe: bool) -> Check:
        request = self.sampling.request(self.tasks[0].messages, "check")
        return Check(request, self.budgets, self.limits, control, probe)


@dataclass
class Measurement:
    log: Log
    executor: Executor
    grading: Grading
    concurrency: int
    on_trial: Callable[[], None]
    _single_stream_left: int = SINGLE_STREAM_ATTEMPTS

    async def checked(self, design: Design, check: Check) -> Design:
        """The design, with the control that works. Budgets that were checked before are not again."""
        earlier = self.log.run.latest.get("check")
        if not earlier or not set(design.budgets) <= set(earlier["budgets"]):
            await self.executor.run([check], self.log.append, 1)
        control = Control(self.log.run.latest["check"]["control"])
        return replace(design, limits=replace(design.limits, control=control))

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
