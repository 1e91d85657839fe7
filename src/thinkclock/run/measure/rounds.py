"""Measuring in rounds, dropping beaten budgets, until the best one is statistically clear."""

import random
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import compress

import numpy as np

from thinkclock.core.budgets import Budget
from thinkclock.core.chat import Request
from thinkclock.core.errors import InputError, check_range, counted, listed
from thinkclock.core.records import RoundsRecord
from thinkclock.core.reply import Floats
from thinkclock.core.tasks import Task
from thinkclock.formats.runs.folder import Run
from thinkclock.formats.runs.tables import run_table
from thinkclock.formats.runs.verdicts import Verdicts
from thinkclock.formats.trials import to_trials, trial_columns
from thinkclock.planning.batching import single_stream
from thinkclock.planning.racing import ROUND_TASKS, Race
from thinkclock.planning.results import Question
from thinkclock.planning.sweep import Sweep
from thinkclock.run.measure.measurement import Measurement
from thinkclock.run.runner import Runner, RunSettings


@dataclass(frozen=True)
class Rounds:
    """The workload that measures a few tasks at a time, and drops budgets as they are beaten.

    A run that is resumed goes through its stored rounds again, and so to the same decisions.

    Attributes:
        measurement: All that could be measured.
        question: The clock and deadlines under which the budgets are compared.
        tolerance: The gap in pass^k that is too small to be worth more tasks.
        token_cap: The output tokens that the run should stay under, if any.
    """

    measurement: Measurement
    question: Question
    tolerance: float
    token_cap: float | None

    def __post_init__(self) -> None:
        check_range("`tolerance`", self.tolerance, 0, 1)
        check_range("`token_cap`", self.token_cap, 1, 10**15)
        if self.measurement.grading.graders.any_by_agreement:
            raise InputError(
                "`until_clear` may drop the largest budget, which grading by agreement needs as "
                "its reference; leave it out, or use a judge as `grader`."
            )
        if len(self.question.clocks) > 1:
            raise InputError(
                "`until_clear` decides for one clock; give one `clock` and one `latency`."
            )
        if self.question.clocks[0].needs is None:
            return
        for task in self.settings.tasks:
            if task.deadline_s is None and not self.question.deadlines.of(task.scenario):
                raise InputError(
                    '`until_clear` needs a deadline for every task; add `deadline="5s"`.'
                )

    @property
    def settings(self) -> RunSettings:
        return self.measurement.settings

    async def prepare(self) -> None:
        await self.measurement.prepare()

    def sample_request(self) -> Request:
        return self.measurement.sample_request()

    def count_lacking(self, run: Run) -> int:
        return self.measurement.count_lacking(run)

    async def carry_out(self, runner: Runner) -> None:
        race = Race(len(self.settings.budgets), self.tolerance)
        async with aclosing(self.measurement.grading.graders):
            why_it_ended, tasks_done = await self._race(runner, race)
        dropped = self._dropped(race)
        summary = (
            f"{why_it_ended}. That took {tasks_done:,} of "
            f"{counted(len(self.settings.tasks), 'task')} and {tokens_spent(runner.log.run):,} "
            f"tokens, for {self.question.deadlines} under {self.question.clocks[0].label}."
        )
        if dropped:
            summary += f" Dropped: {listed(dropped)}."
        runner.log.append(RoundsRecord(dropped=dropped, summary=summary))

    async def _race(self, runner: Runner, race: Race) -> tuple[str, int]:
        """Run rounds until there is a reason to stop. Returns it, and how many tasks were used."""
        run = runner.log.run
        budgets = self.settings.budgets
        # Files are often sorted by topic or difficulty, and the confidence needs a random order.
        rng = random.Random(self.settings.sampling.seed)
        tasks = rng.sample(list(self.settings.tasks), len(self.settings.tasks))
        last_round_tokens = 0
        has_called = False

        for start in range(0, len(tasks), ROUND_TASKS):
            batch = tasks[start : start + ROUND_TASKS]
            lacking = self.measurement.lacking(run, batch, list(compress(budgets, race.alive)))
            tokens_before = tokens_spent(run)
            if lacking and self._is_past_cap(tokens_before + last_round_tokens):
                why = "The next round would pass the token cap, and the choice is not yet clear"
                return why, start

            await self.measurement.fill(runner, lacking, start_alone=not has_called)
            if Verdicts(run).awaited:
                return "Some trials are not graded, so the rounds cannot go on", start
            has_called = has_called or bool(lacking)
            last_round_tokens = tokens_spent(run) - tokens_before
            race.add(self._scores(run, batch, budgets))
            runner.log.append(RoundsRecord(dropped=self._dropped(race)))
            if race.clear:
                why = (
                    f"The choice is clear: with 95% confidence, {budgets[race.leader]} is within "
                    f"{self.tolerance * 100:g} points of the best pass^{self.question.k}"
                )
                return why, start + len(batch)
        return "The tasks ran out before the choice was clear", len(tasks)

    def _is_past_cap(self, tokens: int) -> bool:
        return self.token_cap is not None and tokens >= self.token_cap

    def _dropped(self, race: Race) -> list[int | str]:
        """The budgets that the race has eliminated, as a run's log stores them."""
        dropped = compress(self.settings.budgets, ~race.alive)
        return [budget.value if budget.ending is None else str(budget) for budget in dropped]

    def _scores(self, run: Run, batch: Sequence[Task], budgets: Sequence[Budget]) -> Floats:
        """pass^k as `plan` would score it: a row for each task of a round, a column a budget."""
        question = self.question
        clock = question.clocks[0]
        sweep = Sweep(single_stream(to_trials([run_table(run, trial_columns({}))])))
        sweep.unknown_charges(clock)  # raises if the trials lack what this clock needs
        pass_k = sweep.score(clock, question.deadlines, question.k, question.draws).pass_k

        wanted = {task.key for task in batch}
        rows = [row for row, key in enumerate(sweep.tasks.rows()) if key in wanted]
        swept = [arm.budget for arm in sweep.arms]
        columns = [swept.index(budget) for budget in budgets]
        return pass_k[np.ix_(rows, columns)]


def tokens_spent(run: Run) -> int:
    """The output tokens that a run's calls wrote. What several trials share counts once."""
    tokens_by_call: dict[object, int] = {}
    for key, entry in run.trials.items():
        trial = entry.facts
        thinking = trial.thinking_tokens or 0
        output = trial.output_tokens or 0
        if trial.composed:
            # Its thinking is the trace's. Trials with the same answer started at the same moment.
            tokens_by_call[trial.attempt_key, trial.started_at] = max(output - thinking, 0)
        else:
            tokens_by_call[key] = max(output, thinking)
    traced = sum(entry.facts.tokens for entries in run.traces.values() for entry in entries)
    return sum(tokens_by_call.values()) + traced
