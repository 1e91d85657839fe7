"""Trials arranged once as arrays, so that they can be scored under any clock and deadline."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from thinkclock.core.budgets import Budget, no_effect
from thinkclock.core.deadlines import Deadline, Deadlines, Known
from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.notices import Notice
from thinkclock.core.reply import Floats, UsageColumns
from thinkclock.core.time import Clock, DeadlineFor, Paused
from thinkclock.core.trials import BLOCK_ROWS, Trials
from thinkclock.planning.results import Arm
from thinkclock.planning.timing import Draws, Rates, Times, rates, situations, time_within, times_of

Indices: TypeAlias = NDArray[np.integer[Any]]
Mask: TypeAlias = NDArray[np.bool_]

MAX_CELLS = 20_000_000
ALL_TASKS = slice(None)


@dataclass(frozen=True)
class Block:
    """Cells with the same scenario and number of attempts, which can be scored as one matrix.

    Attributes:
        scenario: Their scenario, which decides their deadline.
        cells: The task and the arm of each cell, as an index into a matrix of tasks by arms.
        trials: Cells by attempts: where each attempt stands in the table of trials.
    """

    scenario: str | None
    cells: tuple[Indices, Indices]
    trials: Indices

    @property
    def attempts(self) -> int:
        """How many attempts each of its cells has."""
        return int(self.trials.shape[1])

    def only_with(self, holds: Mask) -> "Block":
        """A block of only the cells in which something holds for some trial."""
        wanted = holds[self.trials].any(axis=1)
        tasks, arms = self.cells
        return Block(self.scenario, (tasks[wanted], arms[wanted]), self.trials[wanted])


class Facts(NamedTuple):
    """An arm's figures that do not depend on the clock, as means in which tasks count equally.

    Attributes:
        right: The share of attempts with a right answer, on time or not.
        wrong: The share with a wrong answer.
        no_answer: The share with no answer.
        error: The share whose call failed.
        tokens: The mean of the token counts that are known, if any is.
        seconds: The mean of the recorded times that are known, if any is.
    """

    right: float
    wrong: float
    no_answer: float
    error: float
    tokens: float | None
    seconds: float | None


class Sweep:
    """A set of trials, laid out by task and arm.

    A cell is one task under one arm. A matrix has a row for each task and a column for each arm,
    with NaN in a cell that was not tried.

    Args:
        trials: The trials.
        deadline_for: The moment of a reply that has to come before the deadline.
        errors_are_late: Whether a failed call counts as late however soon it failed, as it must
            under an on-time constraint.

    Attributes:
        trials: The trials, as they were read.
        arms: The columns of a matrix, with less thinking first.
        tasks: The rows of a matrix: each task's scenario and id, sorted.
        shape: The numbers of tasks and of arms.
        scenarios: The rows that each scenario takes up. None holds the tasks without one.
        arm_of: For each trial, its column.
        attempts: A matrix of the number of trials in each cell.
        dropped: For each arm, whether its run gave up on it early.
        replaced: For each arm, whether its server has since got another model.
        errored: For each trial, whether its call failed.
        unanswered: For each trial, whether it ran but gave no answer.
        right: For each trial, whether it ran and gave a right answer.
        deadline_for: As given.
        dollars: Each trial's cost, or NaN.
        whole_usage: Each trial's tokens and seconds.
        usage: The part of those that the deadline is for, for a clock to charge.
        token_sources: Where the tokens of `usage` were taken from.
    """

    def __init__(
        self,
        trials: Trials,
        deadline_for: DeadlineFor = DeadlineFor.LAST_TOKEN,
        *,
        errors_are_late: bool = False,
    ) -> None:
        frame = trials.frame
        self.trials = trials
        self.arms, arm_keys = _distinct_arms(frame)
        self.tasks = _distinct(frame, "scenario", "task").sort("scenario", "task")
        self.shape = (self.tasks.height, len(self.arms))
        _check_size(*self.shape)
        self.scenarios = _rows_by_scenario(self.tasks)

        self.arm_of = _positions(frame, arm_keys)
        self.attempts, self._trials_by_cell = self._by_cell()
        cell_ends = self.attempts.cumsum(dtype=np.int32).reshape(self.shape)
        self._cell_starts = cell_ends - self.attempts
        self.dropped = self._dropped_arms()
        self.replaced = np.array([arm.model in self.trials.replaced for arm in self.arms])

        # A trial has one outcome, the first that applies: error, no answer, then right or wrong.
        self.errored = frame["error"].is_not_null().to_numpy()
        answered = frame["answered"].fill_null(True).to_numpy()
        correct = frame["correct"].fill_null(False).to_numpy()
        self.unanswered = ~self.errored & ~answered
        self.right = ~self.errored & answered & correct

        self.deadline_for = deadline_for
        tokens, self.token_sources = self._tokens("output_tokens", "thinking_tokens")
        self.whole_usage = UsageColumns(tokens, _floats(frame["seconds"]))
        self.usage = self.whole_usage
        if deadline_for is DeadlineFor.FIRST_ANSWER:
            tokens, self.token_sources = self._tokens("thinking_tokens")
            # Where the budget stands in, the thinking was still no longer than the whole reply.
            tokens = np.where(
                tokens > self.whole_usage.output_tokens, self.whole_usage.output_tokens, tokens
            )
            self.usage = UsageColumns(tokens, _floats(frame["first_answer_seconds"]))
        if errors_are_late:
            self.usage = UsageColumns(
                np.where(self.errored, np.nan, self.usage.output_tokens),
                np.where(self.errored, np.nan, self.usage.seconds),
            )
        self.dollars = _floats(frame["cost"])
        self._own_deadline_s = _floats(frame["deadline"])
        # A report asks many questions of one sweep, and these figures recur in their answers.
        self._facts: dict[tuple[str | None, int, int], Facts] = {}
        self._times: dict[tuple[Clock, str | None, int, int], Times] = {}

    @property
    def fewest_attempts(self) -> int:
        """The fewest attempts in any cell that was tried."""
        return int(self.attempts[self.attempts > 0].min())

    @property
    def median_own_deadline_s(self) -> float | None:
        """The median of the deadlines that the trials bring; None if none has one."""
        known_s = self._own_deadline_s[~np.isnan(self._own_deadline_s)]
        return float(np.median(known_s)) if known_s.size else None

    @cached_property
    def task_of(self) -> Indices:
        """For each trial, its row."""
        return _positions(self.trials.frame, self.tasks)

    @cached_property
    def error_counts(self) -> Indices:
        """The number of failed calls at each task."""
        failed = _positions(self.trials.frame.filter(self.errored), self.tasks)
        return np.bincount(failed, minlength=self.tasks.height)

    @cached_property
    def invalid_reason(self) -> Notice | None:
        """Why no budget can be recommended, if there is one model and it ignores its budgets."""
        if len({arm.model for arm in self.arms}) > 1:
            return None
        # A budget that is a word becomes null, and is left out.
        cap = pl.col("budget").cast(pl.String).cast(pl.Int64, strict=False)
        counted = self.trials.frame.select("budget", "thinking_tokens").drop_nulls()
        thinking = counted.with_columns(cap)
        median_by_cap = thinking.filter(pl.col("budget") > 0).group_by("budget").median()
        evidence = no_effect(dict(median_by_cap.rows()))
        return None if evidence is None else Notice("budget_has_no_effect", evidence=evidence)

    def score(self, clock: Clock, deadlines: Deadlines, k: int, draws: Draws) -> Rates:
        """A matrix of each rate, with NaN in cells of fewer than k attempts. An error fails."""
        return self._score(clock, deadlines, k, draws, errors_pass=False)

    def score_errors_as_passes(
        self, clock: Clock, deadlines: Deadlines, k: int, draws: Draws
    ) -> Rates:
        """As `score`, had every failed call been right and instant. Cells with none are NaN."""
        return self._score(clock, deadlines, k, draws, errors_pass=True)

    def facts(self, scenario: str | None, column: int, k: int) -> Facts:
        """The figures that no clock changes, of a scenario's scored tasks under an arm."""
        key = (scenario, column, k)
        if key not in self._facts:
            tasks = self.scored_tasks(self.rows_of(scenario), column, k)
            self._facts[key] = self._facts_of(tasks, column)
        return self._facts[key]

    def _facts_of(self, tasks: Indices, column: int) -> Facts:
        trials = self.trials_in(tasks, column)
        right, unanswered, errored = (
            self.right[trials],
            self.unanswered[trials],
            self.errored[trials],
        )

        def share(holds: Mask) -> float:
            return float(self.task_means(holds, tasks, column).mean())

        def mean(values: Floats) -> float | None:
            means = self.task_means(values[trials], tasks, column)
            return None if np.isnan(means).all() else float(np.nanmean(means))

        return Facts(
            right=share(right),
            wrong=share(~(right | errored | unanswered)),
            no_answer=share(unanswered),
            error=share(errored),
            tokens=mean(self.whole_usage.output_tokens),
            seconds=mean(self.whole_usage.seconds),
        )

    def task_means(self, values: Mask | Floats, tasks: Indices, column: int) -> Floats:
        """Each task's mean of the known values of its `trials_in`; NaN where none is known."""
        task_of = np.repeat(np.arange(len(tasks)), self.attempts[tasks, column])
        known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            return np.bincount(task_of, np.where(known, values, 0.0)) / np.bincount(task_of, known)

    def times(self, clock: Clock, scenario: str | None, column: int, k: int) -> Times:
        """The mean, p50 and p95 latency of a scenario's scored tasks under an arm."""
        key = (clock, scenario, column, k)
        if key not in self._times:
            tasks = self.scored_tasks(self.rows_of(scenario), column, k)
            self._times[key] = times_of(*self._timings(clock, tasks, column))
        return self._times[key]

    def time_within(self, share: float, clock: Clock, tasks: Indices, column: int) -> float | None:
        """The `share` quantile of the latency of some tasks under an arm."""
        return time_within(share, *self._timings(clock, tasks, column))

    def rows_of(self, scenario: str | None) -> slice:
        """The rows of a scenario's tasks. None stands for all the tasks."""
        return ALL_TASKS if scenario is None else self.scenarios[scenario]

    def scored_tasks(self, tasks: slice, column: int, k: int) -> Indices:
        """The tasks among `tasks` that have at least k attempts under an arm."""
        return np.arange(self.tasks.height)[tasks][self.attempts[tasks, column] >= k]

    def _timings(
        self, clock: Clock, tasks: Indices, column: int
    ) -> tuple[Floats, Floats | None, Floats]:
        """Each trial's latency, jitter sigma and weight. The weights make tasks count equally."""
        trials = self.trials_in(tasks, column)
        usage = self._usage_of(trials)
        # A paused clock charges nothing, but the replies took their time all the same.
        seconds = usage.seconds if isinstance(clock, Paused) else clock.charge_all(usage)
        counts = self.attempts[tasks, column]
        return seconds, clock.spread(usage), 1 / np.repeat(counts, counts)

    def _usage_of(self, trials: Indices) -> UsageColumns:
        return UsageColumns(self.usage.output_tokens[trials], self.usage.seconds[trials])

    def trials_in(self, tasks: Indices, column: int) -> Indices:
        """The row indices of some tasks' trials under an arm, task by task."""
        counts = self.attempts[tasks, column].astype(np.intp)
        # Each cell's trials are one stretch of `_trials_by_cell`; these are laid end to end.
        starts_here = counts.cumsum() - counts
        shifts = np.repeat(self._cell_starts[tasks, column] - starts_here, counts)
        return np.asarray(self._trials_by_cell[np.arange(len(shifts)) + shifts], dtype=np.intp)

    def unknown_charges(self, clock: Clock) -> int:
        """How many right trials the clock cannot charge. Refuses an arm with nothing to charge."""
        unknown = np.isnan(clock.charge_all(self.usage))
        if not unknown.any():
            return 0
        has_charge = self._any_by_arm(~unknown)
        ran = self._any_by_arm(~self.errored)
        uncharged = [self.arms[column] for column in np.flatnonzero(ran & ~has_charge)]
        if uncharged:
            raise _missing_column(clock, uncharged, self.deadline_for)
        return int((unknown & self.right).sum())

    def check_scenarios(self, deadlines: Deadlines) -> None:
        """Refuse a deadline for a scenario that no trial has, which is likely a typing mistake."""
        known = [name for name in self.scenarios if name is not None]
        remedy = f"use one of {listed(known)}" if known else 'add a "scenario" column'
        for name in deadlines.by_scenario:
            if name not in known:
                raise InputError(
                    f"`deadline`: no trial has the scenario {quoted(name)}; {remedy}."
                    + suggestion(name, known)
                )

    def blocks(self, most_trials: float = math.inf) -> Iterator[Block]:
        """The tried cells by scenario and number of attempts, split at about `most_trials`."""
        for scenario, rows in self.scenarios.items():
            attempts = self.attempts[rows]
            for count in np.unique(attempts[attempts > 0]):
                numbers = np.flatnonzero(attempts == count)
                parts = 1 + int(len(numbers) * count / most_trials)
                for part in np.array_split(numbers, min(parts, len(numbers))):
                    rows_in_scenario, columns = np.divmod(part, len(self.arms))
                    cells = (rows_in_scenario + rows.start, columns)
                    places = self._cell_starts[cells][:, None] + np.arange(count)
                    yield Block(scenario, cells, self._trials_by_cell[places])

    def deadline(self, block: Block, clock: Clock, deadlines: Deadlines) -> Deadline:
        """A block's deadline: the one that was stated for it, else each trial's own."""
        if isinstance(clock, Paused):
            return Known(math.inf)
        stated = deadlines.of(block.scenario)
        if stated is not None:
            return stated
        own_s = self._own_deadline_s[block.trials]
        without_deadline = block.trials[np.isnan(own_s)]
        if not without_deadline.size:
            return Known(own_s * deadlines.own_factor)
        if not deadlines and not self.trials.has("deadline"):
            raise needs_deadline(clock)
        first_task = self.trials.frame["task"][int(without_deadline[0])]
        raise _task_lacks_deadline(first_task, block.scenario)

    def _score(
        self, clock: Clock, deadlines: Deadlines, k: int, draws: Draws, *, errors_pass: bool
    ) -> Rates:
        """The rates in every cell; with `errors_pass`, only in those that have a failed call."""
        # With jitter, how finely a block is integrated depends on the spreads of all its trials.
        has_jitter = clock.spread(self._usage_of(np.arange(0))) is not None
        blocks = self.blocks(math.inf if has_jitter else BLOCK_ROWS)
        if errors_pass:
            blocks = (block.only_with(self.errored) for block in blocks)
        matrices = np.full((len(Rates._fields), *self.shape), np.nan)
        for block in blocks:
            if block.attempts < k or not block.trials.size:
                continue
            usage = self._usage_of(block.trials)
            right = self.right[block.trials]
            charge_s = clock.charge_all(usage)
            charge_s = np.where(np.isnan(charge_s), np.inf, charge_s)  # an unknown time is late
            if errors_pass:
                right |= self.errored[block.trials]
                charge_s[self.errored[block.trials]] = 0.0
            deadline = self.deadline(block, clock, deadlines)
            timings = situations(charge_s, clock.spread(usage), deadline, draws)
            matrices[:, *block.cells] = rates(right, timings, k)
        return Rates(*matrices)

    def _by_cell(self) -> tuple[Indices, Indices]:
        """The matrix of attempts, and all the trials in the order of their cells, row by row."""
        cell_of = _positions(self.trials.frame, self.tasks).astype(np.int32)
        cell_of *= len(self.arms)
        cell_of += self.arm_of
        attempts = np.bincount(cell_of, minlength=math.prod(self.shape)).astype(np.int32)
        return attempts.reshape(self.shape), np.argsort(cell_of, kind="stable").astype(np.int32)

    def _any_by_arm(self, holds: Mask) -> Mask:
        """For each arm, whether something holds for any of its trials."""
        found = np.zeros(len(self.arms), dtype=bool)
        found[self.arm_of[holds]] = True
        return found

    def _dropped_arms(self) -> Mask:
        """The arms that a run gave up on, and that have not caught up on their tasks since."""
        given_up = {(model, str(budget)) for model, budget in self.trials.dropped}
        was_given_up = np.array([(arm.model, arm.budget_name) in given_up for arm in self.arms])
        tasks_tried = (self.attempts > 0).sum(axis=0)
        return np.asarray(was_given_up & (tasks_tried < tasks_tried.max()))

    def _tokens(self, *columns: str) -> tuple[Floats, list[str]]:
        """Each trial's tokens, from these columns or else its budget, and the sources used.

        An arm takes all its counts from the best source that it has any from, so that its trials
        are charged alike.
        """
        # A budget that is no number becomes NaN.
        caps = np.array([arm.cap for arm in self.arms], dtype=np.float64)
        tokens = np.broadcast_to(np.nan, len(self.arm_of))
        sources_used = []
        lacks_source = np.ones(len(self.arms), dtype=bool)
        for source in (*columns, "the budget"):
            counts = _floats(self.trials.frame[source]) if source in columns else caps[self.arm_of]
            uses_source = lacks_source & self._any_by_arm(~np.isnan(counts))
            if uses_source.all():
                return counts, [source]
            if uses_source.any():
                tokens = np.where(uses_source[self.arm_of], counts, tokens)
                sources_used.append(source)
            lacks_source &= ~uses_source
        return tokens, sources_used


def needs_deadline(clock: Clock) -> InputError:
    """The error for a clock that charges time when there is no deadline at all."""
    return InputError(f'`clock="{clock.name}"` needs a deadline; add `deadline="5s"`.')


def _distinct_arms(frame: pl.DataFrame) -> tuple[list[Arm], pl.DataFrame]:
    """The arms of a table of trials, and a table of how it writes each, in the same order."""
    keys = _distinct(frame, "model", "budget", "ending")
    arms = []
    for model, written, ending in keys.rows():
        if written is None and ending is not None:
            raise InputError('Trials with an "ending" need a "budget" too; add that column.')
        budget = None if written is None else Budget.parse(written, "budget").with_ending(ending)
        arms.append(Arm(model, budget))
    # Smaller budgets come first, because a tie goes to the first.
    order = sorted(range(len(arms)), key=lambda index: arms[index].sort_key())
    return [arms[index] for index in order], keys[order]


def _check_size(tasks: int, arms: int) -> None:
    """Refuse a matrix too large to hold. Its usual cause is a new budget in every row."""
    if tasks * arms > MAX_CELLS:
        raise InputError(
            f"{tasks:,} tasks by {arms:,} budgets is past the limit of "
            f'{MAX_CELLS:,}; check that "budget" holds the cap, not the tokens used.'
        )


def _rows_by_scenario(tasks: pl.DataFrame) -> dict[str | None, slice]:
    """The rows that each scenario takes up, in a table of tasks that is sorted by scenario."""
    sizes = tasks.group_by("scenario", maintain_order=True).len()
    rows = {}
    start = 0
    for scenario, size in sizes.rows():
        rows[scenario] = slice(start, start + size)
        start += size
    return rows


def _distinct(frame: pl.DataFrame, *columns: str) -> pl.DataFrame:
    """The distinct rows of some columns. The streaming engine finds them in little memory."""
    return frame.lazy().select(columns).unique().collect(engine="streaming")


def _positions(frame: pl.DataFrame, keys: pl.DataFrame) -> Indices:
    """For each row of `frame`, the row of `keys` that it matches, in the narrowest type."""
    numbered = keys.lazy().with_row_index()
    found = frame.lazy().join(
        numbered, on=keys.columns, how="left", nulls_equal=True, maintain_order="left"
    )
    rows = found.select("index").collect(engine="streaming").to_series()
    return rows.to_numpy().astype(np.min_scalar_type(keys.height))


def _floats(column: pl.Series) -> Floats:
    """A column with NaN for its nulls. An empty one takes no memory."""
    return column.to_numpy() if column.count() else np.broadcast_to(np.nan, len(column))


def _missing_column(clock: Clock, arms: list[Arm], deadline_for: DeadlineFor) -> InputError:
    """The error for arms whose trials all lack what the clock charges for."""
    is_first_answer = deadline_for is DeadlineFor.FIRST_ANSWER
    if clock.needs == "seconds":
        column = "first_answer_seconds" if is_first_answer else "seconds"
        other_way = 'model the time with `latency="20ms"`'
    else:
        column = "thinking_tokens" if is_first_answer else "output_tokens"
        other_way = 'use recorded seconds (`clock="wall"`, no `latency`)'
    budgets = listed(dict.fromkeys(arm.budget_name for arm in arms))
    return InputError(
        f'`clock="{clock.name}"` needs the column "{column}", which is missing or empty at '
        f"budget {budgets}; add it, map it with `columns` {column}=THEIRS, or {other_way}."
    )


def _task_lacks_deadline(task: str, scenario: str | None) -> InputError:
    """The error for a task with no deadline, where other tasks have one."""
    if scenario is None:
        return InputError(
            f'task {quoted(task)} has no deadline; fill in "deadline" or add `deadline="5s"`.'
        )
    return InputError(
        f"scenario {quoted(scenario)} (task {quoted(task)}) has no deadline; add "
        f'`deadline="{scenario}=5s"`, or `deadline="5s"` for every scenario without its own.'
    )
