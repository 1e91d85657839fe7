"""The choice of budget, from trials or from episodes.

A trial that ended in an error counts as a failure, though nobody knows how the model would have
done. So an arm's true score lies between its score as counted, and its score had all its errors
passed. The worst case for the chosen arm is that its own errors would all have failed, and those
of every rival passed. If it wins even then, it wins whatever the errors hide.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import polars as pl

from thinkclock.core import episodes as causes
from thinkclock.core.errors import InputError, listed
from thinkclock.core.notices import Notice
from thinkclock.core.reply import Floats
from thinkclock.core.time import Clock, DeadlineFor, Paused
from thinkclock.core.trials import Trials
from thinkclock.planning.costs import mean_cost
from thinkclock.planning.estimators import (
    ROUNDING_ERROR,
    chain,
    first_best,
    indistinguishable,
    interval,
    out_of_bag,
    t_interval,
)
from thinkclock.planning.results import (
    Best,
    Comparison,
    ErrorEffect,
    Plan,
    Question,
    Row,
    with_dominated_marked,
)
from thinkclock.planning.sweep import Mask, Sweep
from thinkclock.planning.timing import Rates


def choose(sweep: Sweep, question: Question) -> Plan:
    """Compare the budgets under each clock, on all tasks and in each scenario."""
    sweep.check_scenarios(question.deadlines)
    _check_enough_attempts(sweep, question.k)
    _check_constraints(sweep, question)
    warnings = list(_coverage_warnings(sweep, question.k))
    comparisons: list[Comparison] = []
    for clock in question.clocks:
        unknown = sweep.unknown_charges(clock)
        if unknown:
            warnings.append(
                Notice("unknown_times", needs=clock.needs, trials=unknown, clock=clock.label)
            )
        scored = _ScoredSweep.under(clock, sweep, question)
        scenarios = filter(scored.covers, _scenarios_compared(sweep, question))
        comparisons += map(scored.compare, scenarios)
    notes = []
    if any(clock.needs == "tokens" for clock in question.clocks):
        notes.append(Notice("token_source", sources=" and ".join(sweep.token_sources)))
    return Plan(
        question,
        tuple(comparisons),
        tuple(notes),
        tuple(warnings),
        sweep.invalid_reason,
        by_agreement=sweep.trials.by_agreement,
    )


def _scenarios_compared(sweep: Sweep, question: Question) -> list[str | None]:
    """The groups of tasks that each get a comparison: all of them (None), then each scenario's."""
    named = [scenario for scenario in sweep.scenarios if scenario is not None]
    return [None, *named] if question.by_scenario else [None]


class _Option(NamedTuple):
    """An arm's row, with the mean time that the clock charges it, if that is known."""

    row: Row
    mean_s: float | None

    def tie_break(self) -> tuple[float, ...]:
        """A sort key for models that tie: the quicker first, then the cheaper."""
        figures = (self.mean_s, self.row.mean_cost, self.row.mean_tokens)
        # Rounded, so that equal times are not told apart by the order in which they were summed.
        return tuple(math.inf if each is None else float(f"{each:.9g}") for each in figures)


@dataclass(frozen=True)
class _ScoredSweep:
    """A sweep with its rates under one clock, from which any group of tasks can be compared.

    Attributes:
        sweep: The trials.
        question: What was asked.
        clock: The clock that the rates were computed under.
        rates: Matrices of tasks by arms. A failed call counts as a failure.
        upper_bound: The matrix of pass^k, had every failed call passed.
    """

    sweep: Sweep
    question: Question
    clock: Clock
    rates: Rates
    upper_bound: Floats

    @classmethod
    def under(cls, clock: Clock, sweep: Sweep, question: Question) -> "_ScoredSweep":
        """Score every task and arm under a clock."""
        conditions = (clock, question.deadlines, question.k, question.draws)
        rates = sweep.score(*conditions)
        upper_bound = rates.pass_k
        if sweep.errored.any():
            # fmax keeps the score as counted in the cells without errors, where the other is NaN.
            upper_bound = np.fmax(rates.pass_k, sweep.score_errors_as_passes(*conditions).pass_k)
        return cls(sweep, question, clock, rates, upper_bound)

    def covers(self, scenario: str | None) -> bool:
        """Whether any of a scenario's tasks has enough attempts to be scored."""
        return not np.isnan(self.rates.pass_k[self.sweep.rows_of(scenario)]).all()

    def compare(self, scenario: str | None) -> Comparison:
        """A row for each arm that was tried on a scenario's tasks, and the best of them."""
        tasks = self.sweep.rows_of(scenario)
        tried = np.flatnonzero(~np.isnan(self.rates.pass_k[tasks]).all(axis=0))
        options = [self._option(scenario, column) for column in tried.tolist()]
        rows = with_dominated_marked([option.row for option in options])
        arms = [row.arm for row in rows]

        # Comparing an arm that was dropped early would shrink the shared tasks to its few.
        compared = ~(self.sweep.dropped | self.sweep.replaced)[tried]
        if not compared.any():
            compared[:] = True
        compared = _within_constraints(rows, compared, self.question)
        best = _best(
            list(compress(options, compared)),
            self.rates.pass_k[tasks].take(tried[compared], axis=1),
            self.rates.pass_1[tasks].take(tried[compared], axis=1),
            self.question,
        )

        errors = int(self.sweep.error_counts[tasks].sum())
        if not errors:
            return Comparison(self.clock, scenario, rows, best)
        pass_k = self.rates.pass_k[tasks][:, tried]
        upper_bound = self.upper_bound[tasks][:, tried]
        # An arm that breaks a constraint cannot win, even if its errors had passed.
        is_excluded = np.array([not row.qualifies for row in rows])
        upper_bound[:, is_excluded] = pass_k[:, is_excluded]
        worst = worst_case(pass_k, upper_bound, compared, arms.index(best.arm))
        effect = ErrorEffect(
            errors=errors,
            trials=int(self.sweep.attempts[tasks].sum()),
            could_win=tuple(compress(arms, worst.wins)),
            added_ties=tuple(arm for arm in compress(arms, worst.ties) if arm not in best.ties),
            message=self.sweep.trials.frame["error"][int(self.sweep.errored.argmax())],
        )
        # A lead that rests on a rival's failed calls is no evidence, so that rival is a tie.
        ties = tuple(arm for arm in arms if arm in best.ties or arm in effect.added_ties)
        return Comparison(self.clock, scenario, rows, replace(best, ties=ties), effect)

    def _option(self, scenario: str | None, column: int) -> _Option:
        """One arm's figures: means over those of the tasks that have enough attempts at it."""
        tasks = self.sweep.rows_of(scenario)
        scored = ~np.isnan(self.rates.pass_k[tasks, column])

        def of_tasks(matrix: Floats) -> Floats:
            return matrix[tasks, column][scored]

        def mean(matrix: Floats) -> float:
            return float(of_tasks(matrix).mean())

        arm = self.sweep.arms[column]
        steps = self.question.steps
        pass_1 = mean(self.rates.pass_1)
        low, high = interval(of_tasks(self.rates.pass_k))
        pass_1_low, pass_1_high = interval(of_tasks(self.rates.pass_1))
        pass_at_k_low, pass_at_k_high = interval(of_tasks(self.rates.pass_at_k))
        on_time = mean(self.rates.on_time)
        on_time_low, on_time_high = interval(of_tasks(self.rates.on_time))
        if isinstance(self.clock, Paused):
            on_time_low = on_time_high  # nothing can be late, however few the tasks
        task_numbers = self.sweep.scored_tasks(tasks, column, self.question.k)
        facts = self.sweep.facts(scenario, column, self.question.k)
        cost = mean_cost(self.sweep, task_numbers, column)
        cost_per_success = None
        if cost.mean is not None and pass_1 > 0:
            cost_per_success = cost.mean / pass_1
        times = self.sweep.times(self.clock, scenario, column, self.question.k)
        row = Row(
            model=arm.model,
            budget=arm.budget,
            tasks=int(scored.sum()),
            pass_1=pass_1,
            pass_k=mean(self.rates.pass_k),
            low=low,
            high=high,
            pass_1_low=pass_1_low,
            pass_1_high=pass_1_high,
            pass_at_k=mean(self.rates.pass_at_k),
            pass_at_k_low=pass_at_k_low,
            pass_at_k_high=pass_at_k_high,
            wrong=facts.wrong,
            late=max(0.0, facts.right - pass_1),
            no_answer=facts.no_answer,
            error=facts.error,
            on_time=on_time,
            on_time_low=on_time_low,
            on_time_high=on_time_high,
            chain=chain(pass_1, steps) if steps else None,
            mean_tokens=facts.tokens,
            mean_seconds=facts.seconds,
            p50_seconds=times.p50_s,
            p95_seconds=times.p95_s,
            mean_cost=cost.mean,
            mean_cost_low=cost.low,
            mean_cost_high=cost.high,
            cost_per_success=cost_per_success,
            qualifies=not self.question.constraints.shortfall(cost.mean, on_time),
        )
        return _Option(row, times.mean_s)


def _within_constraints(rows: Sequence[Row], compared: Mask, question: Question) -> Mask:
    """A mask of the compared arms that meet the constraints; if none does, of the nearest one."""
    qualifying = np.array([row.qualifies for row in rows])
    if (compared & qualifying).any():
        return np.asarray(compared & qualifying)
    if qualifying.any():
        return qualifying  # They were dropped early, but only by arms that are now ruled out.

    def distance(place: int) -> tuple[float, float, float]:
        """A sort key: least shortfall from the limits, then highest pass^k, then lowest p95."""
        row = rows[place]
        shortfall = question.constraints.shortfall(row.mean_cost, row.on_time)
        # Of those that are never on time, the quickest is the nearest.
        slowness_s = math.inf if row.p95_seconds is None else row.p95_seconds
        return shortfall, -row.pass_k, slowness_s

    nearest = min(np.flatnonzero(compared).tolist(), key=distance)
    return np.asarray(np.arange(len(rows)) == nearest)


def _best(options: list[_Option], pass_k: Floats, pass_1: Floats, question: Question) -> Best:
    """The arm with the highest mean pass^k, and how sure that is. Each matrix is tasks by arms."""
    arms = [option.row.arm for option in options]
    ranking = Ranking(pass_k)
    # Within a model, a tie goes to less thinking, which comes first.
    first_leader_by_model: dict[str | None, int] = {}
    for leader in ranking.leaders:
        first_leader_by_model.setdefault(arms[leader].model, leader)
    winner = min(first_leader_by_model.values(), key=lambda leader: options[leader].tie_break())
    low, high = interval(ranking.scores(winner))
    # Both rates are unknown in the same cells, so both are taken on the same tasks.
    single_attempts = Ranking(pass_1).scores(winner)
    pass_1_low, pass_1_high = interval(single_attempts)
    expected = None
    if ranking.is_paired and len(arms) > 1:
        expected = out_of_bag(ranking.shared, question.resamples, question.seed)
    return Best(
        arm=arms[winner],
        pass_k=float(ranking.means[winner]),
        low=low,
        high=high,
        pass_1=float(single_attempts.mean()),
        pass_1_low=pass_1_low,
        pass_1_high=pass_1_high,
        tasks=len(ranking.shared),
        ties=tuple(compress(arms, ranking.tied_with(winner))),
        expected=expected,
        qualifies=options[winner].row.qualifies,
    )


def _check_constraints(sweep: Sweep, question: Question) -> None:
    """Refuse a limit on cost where no cost is known."""
    if question.constraints.max_cost is not None and not sweep.trials.has("cost"):
        raise InputError(
            '`max_cost` needs costs, and none is known. Give the trials a column "cost"; or add '
            '`price="1.25,10"`, with the columns "prompt_tokens" and "output_tokens". A price of '
            "0 for input counts the output alone."
        )


def _check_enough_attempts(sweep: Sweep, k: int) -> None:
    """Refuse a k that leaves some arm with no task to score: pass^k is never guessed."""
    for arm, attempts in zip(sweep.arms, sweep.attempts.T, strict=True):
        most = int(attempts.max())
        if most < k:
            of_model = f" of {arm.model}" if arm.model else ""
            raise InputError(
                f"`k={k}`: pass^{k} is not available, because it takes {k} attempts at a task and "
                f"no task has more than {most} at budget {arm.budget_name}{of_model}; use "
                f"`k={most}` or measure more attempts."
            )


def _coverage_warnings(sweep: Sweep, k: int) -> Iterator[Notice]:
    """Warn of tasks and arms that are left out of a row or of the comparison."""
    for arm, attempts in zip(sweep.arms, sweep.attempts.T, strict=True):
        too_few = int(((attempts > 0) & (attempts < k)).sum())
        if too_few:
            yield Notice(
                "too_few_attempts", budget=arm.budget_name, model=arm.model, tasks=too_few, k=k
            )
    if sweep.dropped.any():
        names = [arm.budget_name for arm in compress(sweep.arms, sweep.dropped)]
        yield Notice("dropped_early", budgets=names)
    is_shared = (sweep.attempts[:, ~sweep.dropped] >= k).all(axis=1)
    shared = int(np.sum(is_shared))
    left_out = sweep.tasks.height - shared
    if not shared:
        yield Notice("no_shared_tasks")
    elif left_out:
        yield Notice("some_tasks_not_shared", shared=shared, left_out=left_out)


class Ranking:
    """Compares the columns of a matrix of tasks by arms, in which NaN is a task not tried.

    Attributes:
        shared: The rows of the tasks that every arm was tried on. There may be none.
        means: Each arm's mean on those tasks, or on its own if none is shared.
    """

    def __init__(self, pass_k: Floats) -> None:
        self._pass_k = pass_k
        is_untried = np.isnan(pass_k)
        self.shared = pass_k[~is_untried.any(axis=1)] if is_untried.any() else pass_k
        self.means = np.array([self.scores(column).mean() for column in range(pass_k.shape[1])])

    @property
    def is_paired(self) -> bool:
        """Whether the arms are compared on the same tasks."""
        return len(self.shared) > 0

    @property
    def winner(self) -> int:
        """The column with the highest mean. A tie goes to the first."""
        return int(first_best(self.means))

    @property
    def leaders(self) -> list[int]:
        """Every column that has the highest mean, to within rounding error."""
        is_highest = self.means >= self.means.max() * (1 - ROUNDING_ERROR)
        return [int(column) for column in np.flatnonzero(is_highest)]

    def scores(self, column: int) -> Floats:
        """The scores of the tasks that an arm is judged on."""
        if self.is_paired:
            return np.asarray(self.shared[:, column])
        own = self._pass_k[:, column]
        return own[~np.isnan(own)]

    def beats(self, column: int, other: int) -> bool:
        """Whether the first of two arms would be chosen over the second."""
        in_order = sorted([column, other])
        return in_order[int(first_best(self.means[in_order]))] == column

    def tied_with(self, best: int) -> Mask:
        """For each arm, whether it is not significantly worse than arm `best`."""
        if self.is_paired:
            return indistinguishable(self.shared, best)
        # With nothing to pair, only intervals that do not overlap tell arms apart.
        intervals = [interval(self.scores(column)) for column in range(len(self.means))]
        lows, highs = np.transpose(intervals)
        return np.asarray(highs >= lows[best])


class WorstCase(NamedTuple):
    """How each arm stands against the chosen one, in the worst case for the choice.

    Attributes:
        wins: Whether the arm would be chosen instead.
        ties: Whether the data would fail to show that it is worse.
    """

    wins: Mask
    ties: Mask


def worst_case(pass_k: Floats, upper_bound: Floats, compared: Mask, chosen: int) -> WorstCase:
    """Rank the arms again, with every rival's errors counted as passes.

    Args:
        pass_k: Tasks by arms, with errors counted as failures. NaN is a task not tried.
        upper_bound: The same, with errors counted as passes.
        compared: The arms that the choice was made among. The others were dropped early.
        chosen: The column of the arm that was chosen.
    """
    scores = upper_bound.copy()
    scores[:, chosen] = pass_k[:, chosen]
    wins = np.zeros(len(compared), dtype=bool)
    ties = np.zeros(len(compared), dtype=bool)
    gains_by_errors = np.asarray((upper_bound > pass_k).any(axis=0))

    columns = np.flatnonzero(compared).tolist()
    ranking = Ranking(scores[:, columns])
    place_of_chosen = columns.index(chosen)
    ties[columns] = ranking.tied_with(place_of_chosen)
    for place, column in enumerate(columns):
        if column != chosen and gains_by_errors[column]:
            wins[column] = ranking.beats(place, place_of_chosen)

    # An arm may have been dropped only because of its errors. It has fewer tasks than the rest,
    # so it meets the chosen arm alone, on the tasks that the two share.
    for column in np.flatnonzero(~compared & gains_by_errors).tolist():
        pair = sorted([column, chosen])
        wins[column] = pair[Ranking(scores[:, pair]).winner] == column
    return WorstCase(wins, ties | wins)


def sweeps_by_clock(trials: Trials) -> dict[str, Sweep]:
    """A sweep of the episodes that were played under each clock, by the clock's name."""
    clock_names = trials.frame["played_clock"]
    if clock_names.has_nulls():
        raise InputError("Episodes and other trials cannot be compared; plan on each apart.")
    sweeps = {}
    for name in clock_names.unique().sort():
        episodes = trials.frame.filter(pl.col("played_clock") == name)
        sweeps[name] = Sweep(replace(trials, frame=episodes))
    return sweeps


def played_under(trials: Trials, clock_names: Sequence[str]) -> Trials:
    """Only the episodes that were played under these clocks."""
    return replace(
        trials,
        frame=trials.frame.filter(pl.col("played_clock").is_in(clock_names)),
        episodes=tuple(each for each in trials.episodes if each.facts.played_clock in clock_names),
    )


def choose_played(sweeps: dict[str, Sweep], question: Question) -> Plan:
    """Compare the budgets under each clock, on the episodes that were played under it."""
    if (
        question.constraints.on_time is not None
        or question.deadline_for is DeadlineFor.FIRST_ANSWER
    ):
        raise InputError(
            "An episode has no deadline of its own, so `on_time` and `deadline_for` do not apply; "
            "drop them."
        )
    # The world has already charged the time, so nothing more is charged here.
    uncharged = replace(question, clocks=(Paused(),))
    comparisons: list[Comparison] = []
    warnings: list[Notice] = []
    for clock in question.clocks:
        _check_played(sweeps, clock, question)
    by_cause = all(says_why_lost(sweeps[clock.label]) for clock in question.clocks)
    scale = ScoreScale.of(sweeps.values())
    for clock in question.clocks:
        sweep = sweeps[clock.label]
        plan = choose(sweep, uncharged)
        for comparison in plan.comparisons:
            detailed = with_episode_figures(comparison, sweep, question.k, scale, by_cause=by_cause)
            comparisons.append(replace(detailed, clock=clock))
        warnings += plan.warnings
    if _differ_in_tasks([sweeps[clock.label] for clock in question.clocks]):
        warnings.append(Notice("clocks_on_different_tasks"))
    distinct_warnings = tuple(dict.fromkeys(warnings))
    plan = Plan(question, tuple(comparisons), (), distinct_warnings, played=True)
    notes = [Notice("as_played")]
    if not by_cause:
        notes.append(Notice("no_loss_causes"))
    if plan.has_scores:
        notes.append(Notice("own_scores"))
    return plan.with_remarks(notes=notes)


def _differ_in_tasks(sweeps: list[Sweep]) -> bool:
    """Whether the sweeps cover different sets of (scenario, task)."""
    tasks = {frozenset(sweep.trials.frame["scenario", "task"].iter_rows()) for sweep in sweeps}
    return len(tasks) > 1


def _check_played(sweeps: dict[str, Sweep], clock: Clock, question: Question) -> None:
    """Refuse to score episodes under a deadline, or under a clock that none was played with."""
    if question.deadlines:
        asked = "a `deadline`"
    elif clock.label not in sweeps:
        asked = clock.label
    else:
        return
    raise InputError(
        f"These episodes were played under {listed(sweeps)}, and not under {asked}. The model "
        "was told its clock, so they cannot be rescored; play them again."
    )


def says_why_lost(sweep: Sweep) -> bool:
    """Whether every episode that was lost has a cause."""
    is_lost = ~(sweep.right | sweep.errored)
    return not sweep.trials.frame.filter(is_lost)["loss_cause"].has_nulls()


@dataclass(frozen=True)
class ScoreScale:
    """The range of a run's episode scores, shared by all clocks so that means are comparable."""

    lowest: float
    highest: float

    @classmethod
    def of(cls, sweeps: Iterable[Sweep]) -> "ScoreScale":
        """The range of some sweeps' scores, widened to hold 0."""
        scores = [0.0]
        for sweep in sweeps:
            scores.extend(sweep.trials.frame["episode_score"].drop_nulls())
        return cls(min(scores), max(scores))

    @property
    def is_share(self) -> bool:
        """Whether every score lies between 0 and 1."""
        return self.lowest >= 0 and self.highest <= 1


def with_episode_figures(
    comparison: Comparison, sweep: Sweep, k: int, scale: ScoreScale, *, by_cause: bool
) -> Comparison:
    """A comparison whose rows have their mean scores, and if asked, their losses by cause."""
    tasks = sweep.rows_of(comparison.scenario)
    rows = []
    for row in comparison.rows:
        column = sweep.arms.index(row.arm)
        places = sweep.trials_in(sweep.scored_tasks(tasks, column, k), column)
        episodes = sweep.trials.frame[places]
        scored = _with_score(row, episodes, scale)
        rows.append(_with_causes(scored, episodes) if by_cause else scored)
    return replace(comparison, rows=tuple(rows))


def _with_causes(row: Row, episodes: pl.DataFrame) -> Row:
    """The row with its losses split by cause."""

    def share(cause: str) -> float:
        return float(_task_means(episodes, pl.col("loss_cause").eq_missing(cause)).mean())

    unparsed = share(causes.UNPARSED)
    out_of_time = share(causes.OUT_OF_TIME)
    return replace(
        row,
        wrong=share(causes.WRONG),
        late=share(causes.LATE),
        no_answer=unparsed + out_of_time,
        unparsed=unparsed,
        out_of_time=out_of_time,
    )


def _with_score(row: Row, episodes: pl.DataFrame, scale: ScoreScale) -> Row:
    """The row with its mean score, if every episode that ran to its end has a score."""
    finished = episodes.filter(pl.col("error").is_null())
    if finished.is_empty() or finished["episode_score"].has_nulls():
        return row
    # Where scores are negative, a 0 would reward an error.
    scores = _task_means(episodes, pl.col("episode_score").fill_null(scale.lowest))
    # Student's interval has no width when a few tasks agree, and may reach past 0 or 1.
    bounds = interval(scores) if scale.is_share else t_interval(scores)
    low, high = bounds or (None, None)
    return replace(row, mean_score=float(scores.mean()), mean_score_low=low, mean_score_high=high)


def _task_means(episodes: pl.DataFrame, value: pl.Expr) -> Floats:
    """The mean of a value over each task's attempts, so that every task counts alike."""
    by_task = episodes.group_by("scenario", "task", maintain_order=True)
    return np.asarray(by_task.agg(mean=value.mean())["mean"].to_numpy(), dtype=np.float64)
