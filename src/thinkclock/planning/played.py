"""The choice of budget from episodes, each under the clock that it was played with."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from thinkclock.core import episodes as causes
from thinkclock.core.clocks import Clock, Paused
from thinkclock.core.errors import InputError, listed
from thinkclock.core.notices import Notice
from thinkclock.core.reply import Floats
from thinkclock.core.time import DeadlineFor
from thinkclock.core.trials import Trials
from thinkclock.planning.choose import choose
from thinkclock.planning.estimators import interval, t_interval
from thinkclock.planning.results import Comparison, Plan, Question, Row
from thinkclock.planning.sweep import ALL_TASKS, Sweep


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
    by_cause = all(says_why_lost(sweep) for sweep in sweeps.values())
    scale = ScoreScale.of(sweeps.values())
    for clock in question.clocks:
        _check_played(sweeps, clock, question)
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
    """The range of a run's scores. It is one for all clocks, so that their means compare."""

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
    tasks = ALL_TASKS if comparison.scenario is None else sweep.scenarios[comparison.scenario]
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
