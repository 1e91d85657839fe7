"""Trials arranged once as arrays, so that they can be scored under any clock and deadline."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from thinkclock.core.budgets import Budget, no_effect
from thinkclock.core.deadlines import Deadline, Deadlines, Known
from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.notices import Notice
from thinkclock.core.reply import Floats, UsageColumns
from thinkclock.core.time import Clock, DeadlineFor, Paused
from thinkclock.core.trials import Trials
from thinkclock.planning.results import Arm
from thinkclock.planning.timing import Draws, Rates, Times, rates, situations, time_within, times_of

Indices: TypeAlias = NDArray[np.intp]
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

    def only(self, wanted: Mask) -> "Block":
        """A block of only the `wanted` cells."""
        tasks, arms = self.cells
        return Block(self.scenario, (tasks[wanted], arms[wanted]), self.trials[wanted])


class Facts(NamedTuple):
    """The statistics that do not depend on the clock, as matrices of tasks by arms.

    Attributes:
        right: The share of attempts with a right answer, on time or not.
        wrong: The share with a wrong answer.
        no_answer: The share with no answer.
        error: The share whose call failed.
        tokens: The mean of the token counts that are known.
        seconds: The mean of the recorded times that are known.
        cost: The mean of the costs that are known.
    """

    right: Floats
    wrong: Floats
    no_answer: Floats
    error: Floats
    tokens: Floats
    seconds: Floats
    cost: Floats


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
        task_of: For each trial, its row.
        arm_of: For each trial, its column.
        attempts: A matrix of the number of trials in each cell.
        dropped: For each arm, whether its run gave up on it early.
        replaced: For each arm, whether its server has since got another model.
        blocks: All tried cells, in groups that can be scored at once.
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
        self.tasks = frame.select("scenario", "task").unique().sort("scenario", "task")
        self.shape = (self.tasks.height, len(self.arms))
        _check_size(*self.shape)
        self.scenarios = _rows_by_scenario(self.tasks)

        self.task_of = _positions(frame, self.tasks)
        self.arm_of = _positions(frame, arm_keys)
        # Cells are numbered row by row.
        self._cell_of = self.task_of * len(self.arms) + self.arm_of
        self.attempts = self._sum_by_cell(None)
        # In this order each cell's trials are adjacent, and start after those of earlier cells.
        self._trials_by_cell = np.argsort(self._cell_of, kind="stable")
        cell_ends = self.attempts.cumsum().reshape(self.shape)
        self._cell_starts = (cell_ends - self.attempts).astype(np.intp)
        self.dropped = self._dropped_arms()
        self.replaced = np.array([arm.model in self.trials.replaced for arm in self.arms])
        self.blocks = self._blocks()

        # A trial has one outcome, the first that applies: error, no answer, then right or wrong.
        self.errored = frame["error"].is_not_null().to_numpy()
        answered = frame["answered"].fill_null(True).to_numpy()
        correct = frame["correct"].fill_null(False).to_numpy()
        self.unanswered = ~self.errored & ~answered
        self.right = ~self.errored & answered & correct

        self.deadline_for = deadline_for
        tokens, self.token_sources = self._tokens("output_tokens", "thinking_tokens")
        self.whole_usage = UsageColumns(tokens, frame["seconds"].to_numpy())
        self.usage = self.whole_usage
        if deadline_for is DeadlineFor.FIRST_ANSWER:
            tokens, self.token_sources = self._tokens("thinking_tokens")
            # Where the budget stands in, the thinking was still no longer than the whole reply.
            tokens = np.where(
                tokens > self.whole_usage.output_tokens, self.whole_usage.output_tokens, tokens
            )
            self.usage = UsageColumns(tokens, frame["first_answer_seconds"].to_numpy())
        if errors_are_late:
            self.usage = UsageColumns(
                np.where(self.errored, np.nan, self.usage.output_tokens),
                np.where(self.errored, np.nan, self.usage.seconds),
            )
        self.dollars = frame["cost"].to_numpy()
        self._own_deadline_s = frame["deadline"].to_numpy()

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
    def facts(self) -> Facts:
        """Each cell's outcomes and means that no clock changes."""
        wrong = ~(self.right | self.errored | self.unanswered)
        return Facts(
            right=self._mean_by_cell(self.right),
            wrong=self._mean_by_cell(wrong),
            no_answer=self._mean_by_cell(self.unanswered),
            error=self._mean_by_cell(self.errored),
            tokens=self._mean_by_cell(self.whole_usage.output_tokens),
            seconds=self._mean_by_cell(self.whole_usage.seconds),
            cost=self._mean_by_cell(self.dollars),
        )

    @cached_property
    def error_counts(self) -> Floats:
        """A matrix of the number of failed calls in each cell."""
        return self._sum_by_cell(self.errored)

    @cached_property
    def invalid_reason(self) -> Notice | None:
        """Why no budget can be recommended, if there is one model and it ignores its budgets."""
        if len({arm.model for arm in self.arms}) > 1:
            return None
        # A budget that is a word becomes null, and is left out.
        cap = pl.col("budget").cast(pl.Int64, strict=False)
        thinking = self.trials.frame.select(cap, "thinking_tokens").drop_nulls()
        median_by_cap = thinking.filter(pl.col("budget") > 0).group_by("budget").median()
        evidence = no_effect(dict(median_by_cap.rows()))
        return None if evidence is None else Notice("budget_has_no_effect", evidence=evidence)

    def score(self, clock: Clock, deadlines: Deadlines, k: int, draws: Draws) -> Rates:
        """A matrix of each rate, with NaN in cells of fewer than k attempts. An error fails."""
        charge_s = self._charges(clock)
        return self._score(self.blocks, self.right, charge_s, clock, deadlines, k, draws)

    def score_errors_as_passes(
        self, clock: Clock, deadlines: Deadlines, k: int, draws: Draws
    ) -> Rates:
        """As `score`, had every failed call been right and instant. Cells with none are NaN."""
        blocks = []
        for block in self.blocks:
            has_error = self.errored[block.trials].any(axis=1)
            if has_error.any():
                blocks.append(block.only(np.asarray(has_error)))
        right = self.right | self.errored
        charge_s = np.where(self.errored, 0.0, self._charges(clock))
        return self._score(blocks, right, charge_s, clock, deadlines, k, draws)

    def times(self, clock: Clock, tasks: Indices, column: int) -> Times:
        """The mean, p50 and p95 latency of some tasks under an arm."""
        return times_of(*self._timings(clock, tasks, column))

    def time_within(self, share: float, clock: Clock, tasks: Indices, column: int) -> float | None:
        """The `share` quantile of the latency of some tasks under an arm."""
        return time_within(share, *self._timings(clock, tasks, column))

    def scored_tasks(self, tasks: slice, column: int, k: int) -> Indices:
        """The tasks among `tasks` that have at least k attempts under an arm."""
        return np.arange(self.tasks.height)[tasks][self.attempts[tasks, column] >= k]

    def _timings(
        self, clock: Clock, tasks: Indices, column: int
    ) -> tuple[Floats, Floats | None, Floats]:
        """Each trial's latency, jitter sigma and weight. The weights make tasks count equally."""
        trials = self.trials_in(tasks, column)
        usage = UsageColumns(self.usage.output_tokens[trials], self.usage.seconds[trials])
        # A paused clock charges nothing, but the replies took their time all the same.
        seconds = usage.seconds if isinstance(clock, Paused) else clock.charge_all(usage)
        weights = 1 / self.attempts[self.task_of[trials], column]
        return seconds, clock.spread(usage), weights

    def trials_in(self, tasks: Indices, column: int) -> Indices:
        """The row indices of some tasks' trials under an arm, task by task."""
        counts = self.attempts[tasks, column].astype(np.intp)
        # Each cell's trials are one stretch of `_trials_by_cell`; these are laid end to end.
        starts_here = counts.cumsum() - counts
        shifts = np.repeat(self._cell_starts[tasks, column] - starts_here, counts)
        return np.asarray(self._trials_by_cell[np.arange(len(shifts)) + shifts])

    def unknown_charges(self, clock: Clock) -> int:
        """How many right trials the clock cannot charge. Refuses an arm with nothing to charge."""
        unknown = np.isnan(clock.charge_all(self.usage))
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

    def _charges(self, clock: Clock) -> Floats:
        """The seconds charged to each trial. An unknown time is infinite, so it counts as late."""
        charge_s = clock.charge_all(self.usage)
        return np.where(np.isnan(charge_s), np.inf, charge_s)

    def _score(
        self,
        blocks: list[Block],
        right: Mask,
        charge_s: Floats,
        clock: Clock,
        deadlines: Deadlines,
        k: int,
        draws: Draws,
    ) -> Rates:
        """The rates in the cells of some blocks, given each trial's outcome and charge."""
        sigma = clock.spread(self.usage)
        matrices = np.full((len(Rates._fields), *self.shape), np.nan)
        for block in blocks:
            if block.attempts < k:
                continue
            block_sigma = None if sigma is None else sigma[block.trials]
            deadline = self.deadline(block, clock, deadlines)
            timings = situations(charge_s[block.trials], block_sigma, deadline, draws)
            matrices[:, *block.cells] = rates(right[block.trials], timings, k)
        return Rates(*matrices)

    def _sum_by_cell(self, values: Mask | Floats | None) -> Floats:
        """A matrix of the sum of a value over each cell's trials. None counts the trials."""
        totals = np.bincount(self._cell_of, values, minlength=math.prod(self.shape))
        return totals.reshape(self.shape).astype(np.float64)

    def _mean_by_cell(self, values: Mask | Floats) -> Floats:
        """A matrix of the mean of each cell's known values; NaN where none is known."""
        known = ~np.isnan(values)
        with np.errstate(invalid="ignore"):
            return self._sum_by_cell(np.where(known, values, 0.0)) / self._sum_by_cell(known)

    def _any_by_arm(self, holds: Mask) -> Mask:
        """For each arm, whether something holds for any of its trials."""
        return np.bincount(self.arm_of, holds, minlength=len(self.arms)) > 0

    def _dropped_arms(self) -> Mask:
        """The arms that a run gave up on, and that have not caught up on their tasks since."""
        given_up = {(model, str(budget)) for model, budget in self.trials.dropped}
        was_given_up = np.array([(arm.model, arm.budget_name) in given_up for arm in self.arms])
        tasks_tried = (self.attempts > 0).sum(axis=0)
        return np.asarray(was_given_up & (tasks_tried < tasks_tried.max()))

    def _blocks(self) -> list[Block]:
        """Group the tried cells by scenario and by number of attempts."""
        blocks = []
        for scenario, rows in self.scenarios.items():
            attempts = self.attempts[rows]
            for count in np.unique(attempts[attempts > 0]):
                rows_in_scenario, columns = np.nonzero(attempts == count)
                cells = (rows_in_scenario + rows.start, columns)
                places = self._cell_starts[cells][:, None] + np.arange(int(count))
                blocks.append(Block(scenario, cells, self._trials_by_cell[places]))
        return blocks

    def _tokens(self, *columns: str) -> tuple[Floats, list[str]]:
        """Each trial's tokens, from these columns or else its budget, and the sources used.

        An arm takes all its counts from the best source that it has any from, so that its trials
        are charged alike.
        """
        # A budget that is no number becomes NaN.
        caps = np.array([arm.cap for arm in self.arms], dtype=np.float64)
        best_source_first = {name: self.trials.frame[name].to_numpy() for name in columns}
        best_source_first["the budget"] = caps[self.arm_of]
        tokens = np.full(len(self.arm_of), np.nan)
        sources_used = []
        lacks_source = np.ones(len(self.arms), dtype=bool)
        for source, counts in best_source_first.items():
            uses_source = lacks_source & self._any_by_arm(~np.isnan(counts))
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
    keys = frame.select("model", "budget", "ending").unique()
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


def _positions(frame: pl.DataFrame, keys: pl.DataFrame) -> Indices:
    """For each row of `frame`, the row of `keys` that it matches."""
    found = frame.select(keys.columns).join(
        keys.with_row_index(), on=keys.columns, how="left", nulls_equal=True, maintain_order="left"
    )
    return found["index"].to_numpy().astype(np.intp)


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
