"""The question put to the planner, with its limits, and its answer. Field names are JSON keys."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinkclock.core import defaults
from thinkclock.core.budgets import Budget
from thinkclock.core.deadlines import Deadlines
from thinkclock.core.errors import InputError, check_kind, check_on_time
from thinkclock.core.notices import Note, Notice
from thinkclock.core.reply import Floats
from thinkclock.core.time import Clock, DeadlineFor, ModelledWall, Paused
from thinkclock.planning.estimators import ROUNDING_ERROR
from thinkclock.planning.timing import Draws

RESAMPLES = 2000
"""How many bootstrap resamples estimate the score on new tasks."""
LEAST_VISIBLE_RATE = 5e-5
"""A rate below this counts as 0."""


@dataclass(frozen=True)
class Constraints:
    """What a budget has to meet to be chosen. A limit that is None is not set.

    Attributes:
        max_cost: The most that a request may cost on average, in dollars.
        on_time: The least share of replies that have to be on time, right or not.
    """

    max_cost: float | None = None
    on_time: float | None = None

    def __post_init__(self) -> None:
        check_kind("`max_cost`", self.max_cost, Real, "a number")
        if self.max_cost is not None and not 0 < self.max_cost < math.inf:
            raise InputError(
                f"`max_cost` is {self.max_cost:g}; give the mean dollars that a request may "
                "cost, above 0, as in `max_cost=0.005`."
            )
        check_on_time(self.on_time)

    def __bool__(self) -> bool:
        return self.max_cost is not None or self.on_time is not None

    def excess_cost(self, mean_cost: float | None) -> float:
        """The relative excess of a cost over `max_cost`: 0 if within it, infinite if unknown."""
        if self.max_cost is None:
            return 0.0
        if mean_cost is None:
            return math.inf
        return _beyond_rounding(mean_cost / self.max_cost - 1)

    def missing_on_time(self, on_time: float) -> float:
        """The relative shortfall of an on-time rate from the required rate; 0 if it is met."""
        if self.on_time is None:
            return 0.0
        return _beyond_rounding(1 - on_time / self.on_time)

    def is_often_on_time(self, on_time: Floats) -> NDArray[np.bool_]:
        """For each on-time rate, whether it meets the required rate."""
        if self.on_time is None:
            return np.ones(np.shape(on_time), dtype=bool)
        return np.asarray(~(1 - on_time / self.on_time > ROUNDING_ERROR))

    def shortfall(self, mean_cost: float | None, on_time: float) -> float:
        """How far some figures are from meeting both limits; 0 if they do."""
        return self.excess_cost(mean_cost) + self.missing_on_time(on_time)


def _beyond_rounding(gap: float) -> float:
    """The gap, or 0 if it is negative or only floating-point error."""
    return gap if gap > ROUNDING_ERROR else 0.0


@dataclass(frozen=True)
class Question:
    """Which budget is best, under these clocks and deadlines?

    Attributes:
        clocks: The budgets are compared once under each.
        deadlines: The time allowed, for all tasks or for each scenario.
        k: How many attempts at a task must all pass.
        draws: What the attempts at one task have in common.
        steps: The length of a chain of decisions to score as well, if one is wanted.
        seed: Seeds the resamples, and the folds of a policy.
        resamples: How many resamples estimate the score on new tasks; 0 skips the estimate.
        by_scenario: Whether each scenario gets a comparison of its own.
        deadline_for: The moment of a reply that has to come before the deadline.
        constraints: What a budget has to meet to be chosen.
    """

    clocks: tuple[Clock, ...]
    deadlines: Deadlines = field(default_factory=Deadlines)
    k: int = defaults.K
    draws: Draws = field(default_factory=Draws)
    steps: int | None = None
    seed: int = defaults.SEED
    resamples: int = RESAMPLES
    by_scenario: bool = True
    deadline_for: DeadlineFor = DeadlineFor.LAST_TOKEN
    constraints: Constraints = field(default_factory=Constraints)

    @property
    def is_paused(self) -> bool:
        """Whether no clock charges any time."""
        return self.clocks == (Paused(),)

    @property
    def modelled_walls(self) -> list[ModelledWall]:
        """The question's clocks that model the time from a serving speed."""
        return [clock for clock in self.clocks if isinstance(clock, ModelledWall)]

    def variant(self, clock: Clock, deadlines: Deadlines) -> "Question":
        """This question under another clock and deadlines, with no bootstrap or scenario split."""
        return replace(self, clocks=(clock,), deadlines=deadlines, resamples=0, by_scenario=False)


class Arm(NamedTuple):
    """One thing that can be chosen: a budget, on a model.

    Attributes:
        model: The model's name, or None if the trials give none.
        budget: The budget, or None if the trials give none.
    """

    model: str | None
    budget: Budget | None

    @property
    def budget_value(self) -> int | str | None:
        """The budget as JSON gives it: a number, a word, or None."""
        if self.budget is None:
            return None
        return self.budget.value

    @property
    def budget_name(self) -> str:
        """The budget as a table or a sentence gives it."""
        if self.budget is None:
            return "unnamed"
        return str(self.budget)

    @property
    def ending(self) -> str | None:
        """The budget's ending, if it has one."""
        if self.budget is None:
            return None
        return self.budget.ending_name

    @property
    def cap(self) -> int | None:
        """The cap on thinking tokens, if the budget is a number."""
        if self.budget is None:
            return None
        return self.budget.tokens

    def sort_key(self) -> tuple[Budget, bool, str]:
        """Puts less thinking first, then models by name. An unnamed budget sorts as no thinking."""
        model = self.model or ""
        if self.budget is None:
            return Budget(label="none"), False, model
        return self.budget, True, model

    def record(self) -> dict[str, Any]:
        """The arm as JSON."""
        return {"model": self.model, "budget": self.budget_value, "ending": self.ending}


@dataclass(frozen=True, kw_only=True)
class Row:
    """How one budget does under one clock.

    Rates are fractions, averaged over tasks. `pass_1`, `wrong`, `late`, `no_answer` and `error`
    add up to 1. A stated curve is not sampled, so its rows have no task count and no intervals.

    Attributes:
        model: The model's name, if the trials give one.
        budget: The budget, if the trials give one.
        tasks: How many tasks have at least k attempts at this budget.
        pass_1: The chance that one attempt is right and on time.
        pass_k: The chance that all of k attempts at a task are.
        low, high: The 95% interval of `pass_k`.
        pass_1_low, pass_1_high: The 95% interval of `pass_1`.
        pass_at_k: The chance that at least one of k attempts is right and on time.
        pass_at_k_low, pass_at_k_high: The 95% interval of `pass_at_k`.
        wrong: The share of attempts with a wrong answer, on time or not.
        late: The share that are right but not on time.
        no_answer: The share that gave no answer.
        error: The share whose call failed.
        on_time: The share that are on time, right or not.
        on_time_low, on_time_high: The 95% interval of `on_time`.
        chain: The chance that a chain of `Question.steps` decisions all succeed.
        mean_tokens: The mean tokens of an attempt, if they are known.
        mean_seconds: Its mean recorded time, if that is known.
        p50_seconds, p95_seconds: Percentiles of the time that the deadline is for, as the clock
            charges it. With the clock paused, they are those of the recorded time. A trial with
            no time counts as infinitely slow, and a percentile that falls among those is None.
        mean_cost: The mean dollars of a request, if they are known.
        mean_cost_low, mean_cost_high: The 95% interval of `mean_cost`.
        cost_per_success: The dollars spent for each reply that is right and on time.
        qualifies: Whether it meets the question's constraints.
        dominated: Whether another row is as good on pass^k, cost and p95, and better on one.
        unparsed, out_of_time: For episodes, the two causes that make up `no_answer`. There,
            `wrong` and `late` are the shares that were lost by acting wrongly, or too late.
        mean_score: The mean of the episodes' own scores, if they have any.
        mean_score_low, mean_score_high: Its 95% interval.
    """

    model: str | None = None
    budget: Budget | None
    tasks: int | None = None
    pass_1: float
    pass_k: float
    low: float | None = None
    high: float | None = None
    pass_1_low: float | None = None
    pass_1_high: float | None = None
    pass_at_k: float
    pass_at_k_low: float | None = None
    pass_at_k_high: float | None = None
    wrong: float
    late: float
    no_answer: float = 0.0
    error: float = 0.0
    on_time: float
    on_time_low: float | None = None
    on_time_high: float | None = None
    chain: float | None = None
    mean_tokens: float | None = None
    mean_seconds: float | None = None
    p50_seconds: float | None = None
    p95_seconds: float | None = None
    mean_cost: float | None = None
    mean_cost_low: float | None = None
    mean_cost_high: float | None = None
    cost_per_success: float | None = None
    qualifies: bool = True
    dominated: bool = False
    unparsed: float | None = None
    out_of_time: float | None = None
    mean_score: float | None = None
    mean_score_low: float | None = None
    mean_score_high: float | None = None

    @property
    def arm(self) -> Arm:
        """The model and budget that this row is about."""
        return Arm(self.model, self.budget)

    def record(self) -> dict[str, Any]:
        """The row as JSON."""
        return vars(self) | self.arm.record()


@dataclass(frozen=True, kw_only=True)
class Best:
    """The budget to use, and how sure that is.

    Attributes:
        arm: The model and budget with the highest pass^k, of those that meet the constraints.
        pass_k: Its pass^k, on the tasks that all budgets share.
        low, high: The 95% interval of `pass_k`; None for a stated curve.
        pass_1: The share that is right and on time, on the same tasks.
        pass_1_low, pass_1_high: Its 95% interval; None for a stated curve.
        tasks: How many tasks all budgets share; None for a stated curve.
        ties: The arms that are not significantly worse than the best, the best included.
        expected: The out-of-bag pass^k on new tasks, which corrects for the winner's curse.
        qualifies: False if no arm meets the constraints. `arm` is then only the nearest.
    """

    arm: Arm
    pass_k: float
    low: float | None = None
    high: float | None = None
    pass_1: float
    pass_1_low: float | None = None
    pass_1_high: float | None = None
    tasks: int | None = None
    ties: tuple[Arm, ...]
    expected: float | None = None
    qualifies: bool = True

    @property
    def works(self) -> bool:
        """Whether it is worth recommending: it qualifies, and its pass^k is not negligible."""
        return self.qualifies and self.pass_k >= LEAST_VISIBLE_RATE

    @property
    def chosen(self) -> Arm:
        """The arm to report in JSON: the best, or an empty arm if none meets the constraints."""
        return self.arm if self.qualifies else Arm(None, None)

    @property
    def is_sampled(self) -> bool:
        """Whether it was estimated from trials, not computed from a stated curve."""
        return self.low is not None

    def record(self) -> dict[str, Any]:
        """The choice as JSON. `ties` holds the budgets that tie with the same model and ending."""
        alike = [
            tie for tie in self.ties if (tie.model, tie.ending) == (self.arm.model, self.arm.ending)
        ]
        return {
            **self.chosen.record(),
            "qualifies": self.qualifies,
            "nearest": None if self.qualifies else self.arm.record(),
            "pass_k": self.pass_k,
            "low": self.low,
            "high": self.high,
            "pass_1": self.pass_1,
            "pass_1_low": self.pass_1_low,
            "pass_1_high": self.pass_1_high,
            "tasks": self.tasks,
            "expected": self.expected,
            "ties": [tie.budget_value for tie in alike],
            "tied_pairs": [tie.record() for tie in self.ties],
        }


@dataclass(frozen=True, kw_only=True)
class ErrorEffect:
    """What the failed calls among some trials could be hiding.

    Attributes:
        errors: How many trials ended in an error.
        trials: How many trials there are in all.
        could_win: The arms that would beat the best if their errors had passed.
        added_ties: The arms that are significantly worse only because of their errors.
        message: The first error of any trial under the same clock.
    """

    errors: int = 0
    trials: int = 0
    could_win: tuple[Arm, ...] = ()
    added_ties: tuple[Arm, ...] = ()
    message: str = ""


@dataclass(frozen=True)
class Comparison:
    """Every budget under one clock, and the best of them.

    Attributes:
        clock: The clock that charged the time.
        scenario: The scenario whose tasks were used, or None for all tasks.
        rows: One for each arm, with less thinking first.
        best: The choice.
        error_effect: Whether failed calls could change the choice.
        curve: For a stated curve, gives pass^k at any budgets, between the rows too.
    """

    clock: Clock
    scenario: str | None
    rows: tuple[Row, ...]
    best: Best
    error_effect: ErrorEffect = field(default_factory=ErrorEffect)
    curve: Callable[[Floats], Floats] | None = field(default=None, compare=False)

    def row(self, arm: Arm) -> Row | None:
        """An arm's row, or None if it was not tried on these tasks."""
        return next((row for row in self.rows if row.arm == arm), None)

    @property
    def best_row(self) -> Row:
        """The row of the best arm."""
        return next(row for row in self.rows if row.arm == self.best.arm)

    @property
    def anything_on_time(self) -> bool:
        """Whether any budget ever meets the deadline."""
        return any(row.on_time for row in self.rows)

    @property
    def all_failed(self) -> bool:
        """Whether every trial ended in an error, which says nothing of a budget or the clock."""
        return 0 < self.error_effect.errors == self.error_effect.trials

    @property
    def has_times(self) -> bool:
        """Whether the time of any budget is known."""
        return any(row.p50_seconds is not None for row in self.rows)

    @property
    def load(self) -> str | None:
        """The load at which a benchmark measured the clock's speed, if one did."""
        if isinstance(self.clock, ModelledWall):
            return self.clock.load
        return None

    def requests_per_s(self, row: Row) -> float | None:
        """How many requests a second, with a row's replies, make the benchmark's load."""
        throughput = self.clock.throughput if isinstance(self.clock, ModelledWall) else None
        if throughput is None or row.mean_tokens is None:
            return None
        return throughput.requests_per_s_of(row.mean_tokens)

    def row_records(self) -> list[dict[str, Any]]:
        """The rows as JSON, each with its clock and scenario."""
        conditions = self._conditions()
        return [
            conditions | row.record() | {"requests_per_s": self.requests_per_s(row)}
            for row in self.rows
        ]

    def best_record(self) -> dict[str, Any]:
        """The choice as JSON, with its clock and scenario."""
        rate = {"requests_per_s": self.requests_per_s(self.best_row)}
        return self._conditions() | self.best.record() | rate

    def _conditions(self) -> dict[str, Any]:
        """The JSON keys that tell this comparison from the others of a plan."""
        latency_s = None
        first_token_s = None
        if isinstance(self.clock, ModelledWall):
            latency_s = self.clock.latency_s
            first_token_s = self.clock.first_token_s
        return {
            "clock": self.clock.name,
            "latency_s": latency_s,
            "first_token_s": first_token_s,
            "load": self.load,
            "scenario": self.scenario,
        }


@dataclass(frozen=True)
class Plan:
    """The planner's answer to a question.

    Attributes:
        question: What was asked.
        comparisons: For each clock, one on all tasks and then one for each scenario.
        notes: What was modelled or assumed.
        warnings: What limits the answer.
        invalid_reason: Why the choice means nothing, or None if it is valid.
        played: Whether the trials are episodes, which hold only under the clock they ran with.
        by_agreement: Whether trials pass by agreeing with another, and not with a gold answer.
    """

    question: Question
    comparisons: tuple[Comparison, ...]
    notes: tuple[Note, ...] = ()
    warnings: tuple[Notice, ...] = ()
    invalid_reason: Notice | None = None
    played: bool = False
    by_agreement: bool = False

    def with_remarks(
        self, *, notes: Sequence[Note] = (), warnings: Sequence[Notice] = ()
    ) -> "Plan":
        """A copy with more notes and warnings, placed before its own."""
        return replace(self, notes=(*notes, *self.notes), warnings=(*warnings, *self.warnings))

    @property
    def overall(self) -> list[Comparison]:
        """The comparisons on all tasks together: one for each clock."""
        return [each for each in self.comparisons if each.scenario is None]

    def nothing_passed(self, rows: Sequence[Row]) -> bool:
        """Whether every attempt in these rows failed, leaving only the causes to report.

        This is false if some trials were right but late, since those still give an accuracy curve.
        """
        if any(row.pass_1 for row in rows):
            return False
        return self.played or not any(row.late for row in rows)

    @property
    def served(self) -> Comparison:
        """The comparison that a policy follows: that of the first clock that charges time."""
        timed = (each for each in self.overall if not isinstance(each.clock, Paused))
        return next(timed, self.overall[0])

    @property
    def scenarios(self) -> list[Comparison]:
        """The comparisons within a scenario: one for each clock and scenario."""
        return [each for each in self.comparisons if each.scenario is not None]

    @property
    def overall_rows(self) -> list[Row]:
        """The rows on all tasks together, under one clock after another."""
        return [row for comparison in self.overall for row in comparison.rows]

    @property
    def arms(self) -> list[Arm]:
        """Every arm that has a row, once."""
        return list(dict.fromkeys(row.arm for row in self.overall_rows))

    @property
    def several_models(self) -> bool:
        """Whether the choice is between models as well as budgets."""
        return len({row.model for row in self.overall_rows}) > 1

    @property
    def has_costs(self) -> bool:
        """Whether the cost of any budget is known."""
        return any(row.mean_cost is not None for row in self.overall_rows)

    @property
    def has_times(self) -> bool:
        """Whether any budget has a known reply latency. Always false for episodes."""
        return not self.played and any(each.has_times for each in self.overall)

    @property
    def has_loss_causes(self) -> bool:
        """Whether it is on episodes that say why they were lost."""
        return any(row.unparsed is not None for row in self.overall_rows)

    @property
    def has_scores(self) -> bool:
        """Whether it is on episodes that have scores."""
        return any(row.mean_score is not None for row in self.overall_rows)

    @property
    def has_frontier(self) -> bool:
        """Whether there is a Pareto frontier to show: costs, or several models with latencies."""
        return self.has_costs or (self.several_models and self.has_times)

    @property
    def metric(self) -> str:
        """The name of the score that decides, such as pass^3."""
        pass_k = f"pass^{self.question.k}"
        return f"{pass_k} agreement" if self.by_agreement else pass_k

    def name(self, arm: Arm) -> str:
        """An arm as text: the budget, with its model where there is a choice of models."""
        if self.several_models:
            return f"{arm.model or 'unnamed'} at {arm.budget_name}"
        return arm.budget_name

    def record(self) -> dict[str, Any]:
        """The question and its figures as JSON."""
        return {
            "k": self.question.k,
            "steps": self.question.steps,
            "deadline_for": self.question.deadline_for.value,
            "max_cost": self.question.constraints.max_cost,
            "on_time": self.question.constraints.on_time,
            "by_agreement": self.by_agreement,
            "rows": [record for each in self.comparisons for record in each.row_records()],
            "best": [each.best_record() for each in self.comparisons],
        }


Solver: TypeAlias = Callable[[Question], Plan]
"""Answers any question about one set of trials, or one curve."""


def with_dominated_marked(rows: Sequence[Row]) -> tuple[Row, ...]:
    """The rows, each saying whether another beats it on pass^k, mean cost and p95 time."""
    marks = dominated(
        [row.pass_k for row in rows],
        [row.mean_cost for row in rows],
        [row.p95_seconds for row in rows],
    )
    return tuple(replace(row, dominated=bool(mark)) for row, mark in zip(rows, marks, strict=True))


def dominated(success: Sequence[float], *costs: Sequence[float | None]) -> NDArray[np.bool_]:
    """For each option, whether it is Pareto-dominated: another is as good in all, better in one.

    A cost that no option has is ignored. An option that lacks a cost which others have neither
    dominates nor is dominated.

    Args:
        success: Each option's score, of which more is better.
        costs: For each measure of which less is better, such as dollars or time, each option's.

    >>> dominated([0.5, 0.4, 0.3], [2.0, 3.0, 1.0]).tolist()
    [False, True, False]
    """
    counts = np.array([np.negative(success), *costs], dtype=np.float64)
    counts = counts[~np.isnan(counts).all(axis=1)]
    is_beaten = np.zeros(len(success), dtype=bool)
    for option in range(len(success)):
        own = counts[:, [option]]
        rounding = np.abs(own) * ROUNDING_ERROR
        as_good = (counts <= own + rounding).all(axis=0)
        better = (counts < own - rounding).any(axis=0)
        is_beaten[option] = (as_good & better).any()
    return is_beaten
