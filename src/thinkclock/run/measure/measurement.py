"""A measurement: every trial that a run still lacks, in waves, each graded when it has ended."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import NamedTuple

from thinkclock.core.budgets import Budget, Ending
from thinkclock.core.chat import Json, Request
from thinkclock.core.errors import check_range
from thinkclock.core.records import AttemptKey, TrialKey
from thinkclock.core.tasks import Task
from thinkclock.formats.runs.folder import Run
from thinkclock.run.failures import ServerDownError
from thinkclock.run.measure.attempt import Attempt
from thinkclock.run.measure.dry_run import first_request, refuse_what_cannot_be_sent
from thinkclock.run.measure.grading import Grading, require_other_attempts
from thinkclock.run.runner import Runner, RunSettings
from thinkclock.thinking.loop import Limits

SINGLE_STREAM_TASKS = 2
"""An attempt at this many tasks runs alone, to show the speed that one user would see."""
# A wave is this many times the concurrency. The first are short, so that verdicts come early;
# later ones are long, since workers stand idle while each wave drains.
_FIRST_WAVE = 2
_LONGEST_WAVE = 32


class Lacking(NamedTuple):
    """An attempt at a task, and the budgets under which the run has no trial of it.

    With no budgets, it lacks only its probes.
    """

    task: Task
    attempt: int
    budgets: tuple[Budget, ...]


@dataclass(frozen=True)
class Measurement:
    """The workload of `measure`: each task, that many times, under each budget.

    Attributes:
        settings: The run's settings, with its tasks and budgets.
        attempts: How many times each task is tried.
        grading: What gives the trials their verdicts.
        between_waves: Is shown the run, with its verdicts so far, before each wave.
    """

    settings: RunSettings
    attempts: int
    grading: Grading
    between_waves: Callable[[Run], None]

    def __post_init__(self) -> None:
        check_range("`attempts`", self.attempts, 1, 10_000)
        if self.grading.graders.any_by_agreement:
            require_other_attempts(self.attempts)

    async def prepare(self) -> None:
        refuse_what_cannot_be_sent(self.settings)
        await self.grading.graders.check()

    def sample_request(self) -> Request:
        return self.settings.sampling.applied_to(self.settings.tasks[0].request, "check")

    def count_lacking(self, run: Run) -> int:
        return sum(len(each.budgets) for each in self._all_lacking(run))

    async def carry_out(self, runner: Runner) -> None:
        async with aclosing(self.grading.graders):
            await self.fill(runner, self._all_lacking(runner.log.run), start_alone=True)

    async def example_request(self, earlier: Run | None) -> Json:
        """What would be sent for the first task under the largest budget, for a dry run."""
        settings = self.settings
        lacking = Lacking(settings.tasks[0], 0, settings.budgets[-1:])
        attempt = self._job(lacking, None, settings.expected_limits(earlier))
        return await first_request(settings, attempt)

    def planned_attempts(self, earlier: Run | None) -> Iterator[Attempt]:
        """The jobs that carrying it out would run, for a dry run."""
        limits = self.settings.expected_limits(earlier)
        return self._jobs(self._all_lacking(earlier), earlier, limits)

    def lacking(
        self, run: Run | None, tasks: Sequence[Task], budgets: Sequence[Budget]
    ) -> list[Lacking]:
        """What a run lacks of some of the tasks under some of the budgets."""

        def lacks(task: Task, attempt: int, budget: Budget) -> bool:
            key = TrialKey(task.scenario, task.id, attempt, budget.value, None, budget.ending)
            return run is None or run.lacks(key, self.settings.retry_errors)

        found = []
        for task in tasks:
            for attempt in range(self.attempts):
                missing = tuple(budget for budget in budgets if lacks(task, attempt, budget))
                if missing or self._lacks_probes(run, task, attempt):
                    found.append(Lacking(task, attempt, missing))
        return found

    async def fill(self, runner: Runner, lacking: list[Lacking], *, start_alone: bool) -> None:
        """Run these attempts, and grade them.

        Grading runs only between waves, so a slow or CPU-heavy grader never adds to a trial's
        latency.
        """
        concurrency = self._concurrency(runner)
        if start_alone and concurrency > 1:
            alone, lacking = _set_aside_single_stream(lacking)
            self.between_waves(runner.log.run)
            await self._run_wave(runner, alone, concurrency=1)
        for wave in _waves(lacking, concurrency):
            self.between_waves(runner.log.run)
            await self._run_wave(runner, wave, concurrency)
        # An earlier command may have been stopped between a wave and its grading.
        await self.grading.grade_new(runner.log)

    def _all_lacking(self, run: Run | None) -> list[Lacking]:
        return self.lacking(run, self.settings.tasks, self.settings.budgets)

    def _is_probed(self, run: Run | None) -> bool:
        """Whether traces get probes."""
        is_ruled_out = run is not None and run.check is not None and run.check.can_probe is False
        return self.settings.probes and not is_ruled_out

    def _lacks_probes(self, run: Run | None, task: Task, attempt: int) -> bool:
        if run is None or not self._is_probed(run):
            return False
        return run.lacks_probes(AttemptKey(task.scenario, task.id, attempt))

    def _concurrency(self, runner: Runner) -> int:
        """How many attempts run at once: as the user asked, or else one for each worker."""
        asked = self.settings.placement.concurrency
        if asked is not None:
            return asked
        if self.settings.spec.embedded:
            return runner.workers * self.attempts  # a batch of them costs little more than one
        return runner.workers

    async def _run_wave(self, runner: Runner, wave: list[Lacking], concurrency: int) -> None:
        jobs = list(self._jobs(wave, runner.log.run, runner.limits))
        try:
            await runner.execute(jobs, concurrency)
        except ServerDownError:
            await self.grading.grade_new(runner.log)  # so that what was measured can be planned on
            raise
        await self.grading.grade_new(runner.log)

    def _jobs(self, lacking: list[Lacking], run: Run | None, limits: Limits) -> Iterator[Attempt]:
        """The jobs of some attempts. In a probed run, they keep its caps on the probed traces."""
        is_probed = run is not None and self._is_probed(run)
        stored = sorted({key.whole_budget for key in run.trials}) if run and is_probed else []
        for each in lacking:
            caps = tuple(_measured_caps(run, each, stored)) if run else ()
            yield replace(self._job(each, run, limits), measured_caps=caps)

    def _job(self, lacking: Lacking, run: Run | None, limits: Limits) -> Attempt:
        """An attempt's job. It includes any stored trace, since a Ray worker has no log."""
        task = lacking.task
        key = AttemptKey(task.scenario, task.id, lacking.attempt)
        stored_trace = None
        if run is not None and key in run.traces:
            stored_trace = run.load(run.traces[key][-1])
        return Attempt(
            task=task,
            number=lacking.attempt,
            budgets=lacking.budgets,
            limits=limits,
            sampling=self.settings.sampling,
            stored_trace=stored_trace,
            probes_new_trace=self._is_probed(run),
            probes_stored_trace=self._lacks_probes(run, task, lacking.attempt),
        )


def _measured_caps(
    run: Run, lacking: Lacking, stored_budgets: Sequence[Budget]
) -> Iterator[tuple[Budget, float]]:
    """The budgets under which an attempt already has a reply of the kind that probes give."""
    task = lacking.task
    for budget in stored_budgets:
        key = TrialKey(task.scenario, task.id, lacking.attempt, budget.value, None, budget.ending)
        cut_from = run.trials[key].facts.from_trace if key in run.trials else None
        is_like_a_probe = budget.ending is Ending.BRIEF or task.request.is_structured
        if cut_from is not None and is_like_a_probe and budget not in lacking.budgets:
            yield budget, cut_from.started_at


def _set_aside_single_stream(lacking: list[Lacking]) -> tuple[list[Lacking], list[Lacking]]:
    """The first attempt at each of the first tasks, to be run alone; and all the others.

    The other attempts at those tasks run in the batch, which shows what the batch does to them.
    """
    alone: list[Lacking] = []
    others: list[Lacking] = []
    for each in lacking:
        is_new_task = all(each.task is not chosen.task for chosen in alone)
        if len(alone) < SINGLE_STREAM_TASKS and is_new_task:
            alone.append(each)
        else:
            others.append(each)
    return alone, others


def _waves(lacking: list[Lacking], concurrency: int) -> Iterator[list[Lacking]]:
    """The attempts in order, in waves that double in length."""
    size = _FIRST_WAVE * concurrency
    start = 0
    while start < len(lacking):
        end = start + size
        if len(lacking) - end < concurrency:
            end = len(lacking)  # too few are left to fill a wave of their own
        yield lacking[start:end]
        start = end
        size = min(2 * size, _LONGEST_WAVE * concurrency)
