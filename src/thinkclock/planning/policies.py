"""Fitting a policy to trials, and what it gains over the best fixed budget on held-out tasks."""

import heapq
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from thinkclock.core.budgets import Budget
from thinkclock.core.deadlines import Deadlines, Known
from thinkclock.core.errors import InputError, listed, quoted
from thinkclock.core.notices import Notice
from thinkclock.core.policy import BUDGET_SPENT, Policy, Step
from thinkclock.core.reply import Floats
from thinkclock.core.time import Clock, ModelledWall, Paused, TokenClock, fit_wall, format_duration
from thinkclock.planning.costs import mean_cost
from thinkclock.planning.estimators import ROUNDING_ERROR, first_best, gain_interval, interval
from thinkclock.planning.results import Arm, Plan, Question
from thinkclock.planning.sweep import ALL_TASKS, Indices, Mask, Sweep
from thinkclock.planning.timing import Draws, chance_on_time_between

FOLDS = 10
"""The number of cross-validation folds that the tasks are split into."""
SCENARIO_TASKS = 10
"""A scenario with fewer tasks follows the steps of all tasks together."""
_TIME_QUANTILES = 96
"""A step may begin at any of this many quantiles of the trials' times."""
_PAST_THE_SLOWEST = np.array([1.2, 2, 4])
"""A step may also begin at these multiples of the slowest time, since jitter can exceed it."""
_TYPICAL_QUANTILE = 0.5
_SLOW_QUANTILE = 0.9
_LONG_ANSWER_QUANTILE = 0.95

_RARE_DEADLINES = 0.01
"""A model that is best for under this share of the deadlines is not named for them."""

_NEEDS_BUDGETS = "A policy needs named budgets that were tried on the same tasks."


class _Totals(NamedTuple):
    """Sums over the shared tasks of one group, for each fold.

    Attributes:
        tasks: How many tasks there are.
        passes: Their pass^1, as folds by times left by budgets.
        on_time: Their share on time, in the same shape.
    """

    tasks: Floats
    passes: Floats
    on_time: Floats


class Fit:
    """The budgets of some models, scored at every time left on the tasks that they share.

    Only the fit of a single model gives a policy.

    Attributes:
        sweep: The trials.
        clock: What charges their time.
        constraints: What a budget has to meet, at some time left, to be chosen then.
        columns: The sweep's arms that belong to the models, with the quicker first.
        shared: For each task, whether it was tried at all of those.
        fold_of: For each task, its fold.
        charge_s: For each trial, the time that the clock charges; NaN if that is not known.
        groups: The tasks that get steps of their own, by scenario. None stands for all tasks.
    """

    def __init__(
        self, sweep: Sweep, clock: Clock, models: Collection[str | None], question: Question
    ) -> None:
        self.sweep = sweep
        self.clock = clock
        self.constraints = question.constraints
        self._k = question.k
        self._by_scenario = question.by_scenario
        self.columns = [column for column, arm in enumerate(sweep.arms) if arm.model in models]
        self.shared = np.asarray((sweep.attempts[:, self.columns] > 0).all(axis=1))
        if not self.shared.any():
            raise InputError(_NEEDS_BUDGETS)

        self.charge_s = clock.charge_all(sweep.usage)
        # The trials whose times say how long this model takes.
        of_model = np.isin(sweep.arm_of, self.columns)
        self._timed = of_model & ~np.isnan(self.charge_s) & ~sweep.errored
        if not self._timed.any():
            raise InputError("A policy needs trials that ran; these all ended in errors.")

        self.columns = self._quickest_first() if len(models) == 1 else self._soonest_right_first()
        self.fold_of = np.random.default_rng(question.seed).permutation(sweep.tasks.height) % FOLDS
        self.groups = self._groups()
        self._times_s = np.union1d(
            _candidate_times(self.charge_s[self._timed]), self._times_to_qualify()
        )
        self._totals = self._totals_by_group()

    def policy(self) -> Policy:
        """The policy that is fitted to all the tasks."""
        model, budget = self.sweep.arms[self.columns[0]]
        if budget is None:
            raise InputError(_NEEDS_BUDGETS)
        return Policy(
            steps=self._steps(None),
            scenarios={name: self._steps(name) for name in self.groups if name is not None},
            speed=self._speed(),
            answer_tokens=self._long_answer_tokens(self._timed),
            least_s=_four_digits(self.charge_s[self._timed].min()),
            model=model,
            load=self._load(),
            deadline_for=self.sweep.deadline_for,
            on_time=self.constraints.on_time,
            **self.sweep.trials.settings,
        )

    def plain_policy(self, budget: Budget) -> Policy:
        """The policy that gives one budget to every request, whatever time it has left."""
        [column] = (each for each in self.columns if self.sweep.arms[each].budget == budget)
        steps = (self._step(column, 0.0, None),)
        return replace(self.policy(), steps=steps, scenarios={})

    def windows(self, group: str | None, held_out_fold: int | None = None) -> Floats:
        """For each of `columns`, the time left from which and until which it is chosen.

        A budget that is never chosen has an empty window. The tasks of `held_out_fold` have no
        say in the result.
        """
        folds_used = np.arange(FOLDS) != held_out_fold
        totals = _Totals(*(each[folds_used].sum(axis=0) for each in self._totals[group]))
        affordable = np.flatnonzero(self.is_affordable(self.groups[group]))
        choices = affordable[_best_rising_path(self._merits(totals, affordable))]
        # Choices never fall, so each budget's window ends where the next one's begins.
        first_time_at_or_above = choices.searchsorted(np.arange(len(self.columns) + 1))
        edges_s = np.append(self._times_s, np.inf)[first_time_at_or_above]
        return np.stack([edges_s[:-1], edges_s[1:]], axis=1)

    def is_affordable(self, tasks: slice) -> Mask:
        """For each of `columns`, whether its mean cost over some tasks is within the limit.

        Every step is held to the limit, so that the policy keeps it under any mix of deadlines.
        """
        if self.constraints.max_cost is None:
            return np.ones(len(self.columns), dtype=bool)
        costs = [
            mean_cost(self.sweep, self.sweep.scored_tasks(tasks, column, self._k), column)
            for column in self.columns
        ]
        return np.array([not self.constraints.excess_cost(cost.mean) for cost in costs])

    def _merits(self, totals: _Totals, places: Indices) -> Floats:
        """The objective to maximise, as a matrix of times left by the budgets in `places`.

        It is the number of passes. With an on-time constraint, meeting that comes first.
        """
        passes = totals.passes[:, places]
        if self.constraints.on_time is None:
            return passes
        on_time = totals.on_time[:, places] / max(1, float(totals.tasks))
        qualifies = self.constraints.is_often_on_time(on_time)
        # The bonus for meeting the on-time constraint at one time outweighs all passes together.
        promise_kept = passes.sum() + len(passes) + 1
        merits = np.where(qualifies, promise_kept + passes, 0.0)
        # Where no budget meets the constraint, prefer the highest on-time rate.
        return np.where(qualifies.any(axis=1, keepdims=True), merits, on_time)

    def _times_to_qualify(self) -> list[float]:
        """The least time left at which each budget meets the on-time constraint, in each group."""
        share = self.constraints.on_time
        if share is None:
            return []
        times_s = []
        for tasks in self.groups.values():
            task_numbers = np.arange(len(self.shared))[tasks][self.shared[tasks]]
            for column in self.columns:
                times_s.append(self.sweep.time_within(share, self.clock, task_numbers, column))
        return [time_s for time_s in times_s if time_s is not None]

    def _quickest_first(self) -> list[int]:
        """The columns from fastest to slowest, the order in which a policy steps through them.

        Budgets with the same ending are ordered by their thinking. But a full answer with no
        thinking may take longer than a brief one with much, so the endings are merged by median
        latency.
        """
        by_ending = defaultdict(list)
        for column in self.columns:
            by_ending[self.sweep.arms[column].ending].append(column)

        def typical_s(column: int) -> float:
            times_s = self.charge_s[self._timed_in(column)]
            return float(np.median(times_s)) if len(times_s) else 0.0

        return list(heapq.merge(*by_ending.values(), key=typical_s))

    def _soonest_right_first(self) -> list[int]:
        """The columns of several models, by the median time of their right answers.

        A model that is slow on the whole may be quick on the tasks that it solves.
        """

        def right_after_s(column: int) -> float:
            times_s = self.charge_s[self._timed_in(column) & self.sweep.right]
            return float(np.median(times_s)) if len(times_s) else np.inf

        return sorted(self.columns, key=right_after_s)

    def _timed_in(self, column: int) -> Mask:
        """The trials of one arm that have a time."""
        return np.asarray(self._timed & (self.sweep.arm_of == column))

    def _groups(self) -> dict[str | None, slice]:
        """The scenarios that are large enough for steps of their own, and then all tasks."""
        groups: dict[str | None, slice] = {}
        all_shared = self.shared.sum()
        for scenario, tasks in self.sweep.scenarios.items():
            if scenario is None:
                continue  # tasks with no scenario follow the steps for all tasks
            # A scenario that holds every task would only repeat the steps for all tasks.
            if SCENARIO_TASKS <= self.shared[tasks].sum() < all_shared:
                groups[scenario] = tasks
        if not (self._by_scenario and self._may_have_own_steps(groups)):
            groups = {}
        groups[None] = ALL_TASKS
        return groups

    def _may_have_own_steps(self, scenarios: dict[str | None, slice]) -> bool:
        """Whether these scenarios can have their own steps without breaking the mean cost limit.

        They can if each meets the limit alone. A scenario that cannot has to be offset by the
        others, which then must not spend up to the limit themselves.
        """
        if self.constraints.max_cost is None:
            return True
        covers_all = len(scenarios) == len(self.sweep.scenarios)
        return covers_all and all(self.is_affordable(tasks).any() for tasks in scenarios.values())

    def _totals_by_group(self) -> dict[str | None, _Totals]:
        """Each group's sums, at every time left at which a step may begin."""
        # Tasks by folds, with a 1 in each shared task's own fold.
        in_fold = np.eye(FOLDS)[self.fold_of] * self.shared[:, None]
        shape = (FOLDS, len(self._times_s), len(self.columns))
        totals = {
            name: _Totals(in_fold[tasks].sum(axis=0), np.empty(shape), np.empty(shape))
            for name, tasks in self.groups.items()
        }
        for index, time_s in enumerate(self._times_s):
            rates = self.sweep.score(self.clock, Deadlines(Known(time_s)), 1, Draws())
            pass_1 = np.nan_to_num(rates.pass_1[:, self.columns])
            on_time = np.nan_to_num(rates.on_time[:, self.columns])
            for name, tasks in self.groups.items():
                totals[name].passes[:, index] = in_fold[tasks].T @ pass_1[tasks]
                totals[name].on_time[:, index] = in_fold[tasks].T @ on_time[tasks]
        return totals

    def _steps(self, group: str | None) -> tuple[Step, ...]:
        """A step for each budget that is ever chosen for a group, with how long its trials took."""
        return tuple(
            self._step(column, from_s, group)
            for column, (from_s, until_s) in zip(self.columns, self.windows(group), strict=True)
            if from_s < until_s and self._timed_in(column).any()
        )

    def _step(self, column: int, from_s: float, group: str | None) -> Step:
        """The step that uses one arm, which has to have a budget and some timed trials."""
        budget = self.sweep.arms[column].budget
        assert budget is not None
        trials = self._timed_in(column)
        task_numbers = np.arange(len(self.shared))[self.groups[group]]
        own = trials & np.isin(self.sweep.task_of, task_numbers)
        # A scenario with no timed trial at this budget borrows the times of all tasks.
        times_s = self.charge_s[own if own.any() else trials]
        typical_s, slow_s = np.quantile(times_s, [_TYPICAL_QUANTILE, _SLOW_QUANTILE])
        return Step(
            from_s=float(from_s),
            budget=budget,
            typical_s=_four_digits(typical_s),
            slow_s=_four_digits(slow_s),
            answer_tokens=None if budget.ending is None else self._long_answer_tokens(trials),
            spent_share=self._spent_share(budget, own),
        )

    def _spent_share(self, budget: Budget, trials: Mask) -> float | None:
        """The share of some trials that spent a budget of tokens, if they have counts."""
        thinking_tokens = self.sweep.trials.frame["thinking_tokens"].filter(trials).drop_nulls()
        if not budget.tokens or thinking_tokens.is_empty():
            return None
        spent = (thinking_tokens >= BUDGET_SPENT * budget.tokens).sum()
        return round(float(spent) / len(thinking_tokens), 3)

    def _long_answer_tokens(self, trials: Mask) -> int | None:
        """The 95th percentile of some trials' answer lengths; None if they have no counts."""
        frame = self.sweep.trials.frame.filter(trials)
        answer_tokens = frame["output_tokens"] - frame["thinking_tokens"]
        long_answer = answer_tokens.quantile(_LONG_ANSWER_QUANTILE, "higher")
        if long_answer is None:
            return None
        return max(1, int(long_answer))

    def _load(self) -> str | None:
        """The load at which the policy's times hold: a benchmark's, or that of the trials."""
        if isinstance(self.clock, ModelledWall):
            return self.clock.load
        if isinstance(self.clock, TokenClock):
            return None
        return self.sweep.trials.load

    def _speed(self) -> ModelledWall | None:
        """The serving speed at which the policy's times hold: the clock's, else the trials' own."""
        if isinstance(self.clock, TokenClock):
            return ModelledWall(1 / self.clock.tokens_per_s)
        wall = self.clock if isinstance(self.clock, ModelledWall) else self._measured_speed()
        if wall is None:
            return None
        return ModelledWall(_four_digits(wall.latency_s), _four_digits(wall.first_token_s))

    def _measured_speed(self) -> ModelledWall | None:
        """The serving speed that the trials show, if they have both tokens and times."""
        frame = self.sweep.trials.frame.filter(self._timed)
        tokens = np.nan_to_num(self.sweep.whole_usage.output_tokens[self._timed])
        return fit_wall(zip(tokens, frame["first_token_seconds"], frame["seconds"], strict=True))


def _candidate_times(charge_s: Floats) -> Floats:
    """The times left at which a step may begin, from 0 up.

    The best budget can only change at a time that some trial took, so these are drawn from those.
    """
    seen_s = np.quantile(charge_s, np.linspace(0, 1, _TIME_QUANTILES), method="higher")
    beyond_s = seen_s[-1] * _PAST_THE_SLOWEST
    return np.unique([_four_digits(time_s) for time_s in (0, *seen_s, *beyond_s)])


def _best_rising_path(passes: Floats) -> Indices:
    """The budget to choose at each time, given the passes of each: a matrix of times by budgets.

    The choices have the most passes in all, under the rule that more time never means an
    earlier budget. That rule keeps noise from flipping the choice, and the policy short. They are
    found by dynamic programming, as in the Viterbi algorithm.
    """
    # Forwards: totals[t, b] becomes the most passes up to time t, of a path that ends on budget b.
    totals = passes.copy()
    for time in range(1, len(totals)):
        totals[time] += np.maximum.accumulate(totals[time - 1])
    # Backwards: take the best budget that is no larger than the one chosen for the next time.
    choices = np.empty(len(totals), dtype=np.intp)
    largest_allowed = totals.shape[1] - 1
    for time in reversed(range(len(totals))):
        largest_allowed = int(first_best(totals[time, : largest_allowed + 1]))
        choices[time] = largest_allowed
    return choices


def _four_digits(seconds: float) -> float:
    """A time to four significant digits, for a file that people read."""
    return float(f"{seconds:.4g}")


@dataclass(frozen=True)
class Gain:
    """A policy beside the best fixed budget, each chosen without the task that it is scored on.

    Attributes:
        policy: The policy's pass^1.
        fixed: The fixed budget's pass^1.
        gain: The first minus the second.
        low, high: The 95% interval of the gain.
        steps_dropped: Whether the fixed budget is better, so that a plain policy is saved.
        fixed_arm: The fixed budget that the same choice, by pass^1, gives on all the tasks.
    """

    policy: float
    fixed: float
    gain: float
    low: float
    high: float
    steps_dropped: bool
    fixed_arm: Arm

    def record(self) -> dict[str, Any]:
        """The gain as JSON."""
        record = dict(vars(self))
        arm = record.pop("fixed_arm")
        return record | {"fixed_budget": arm.budget_value, "fixed_ending": arm.ending}


def cross_validated_gain(fit: Fit, deadlines: Deadlines, draws: Draws) -> Gain | None:
    """Score each fold of tasks by what the other folds choose. None if there is only one fold."""
    folds = np.unique(fit.fold_of[fit.shared])
    if len(folds) < 2:
        return None
    fixed_arm, fixed_by_task = _best_fixed_budget(fit, folds, deadlines, draws)
    fixed = fixed_by_task[fit.shared]
    policy = _held_out_scores(fit, deadlines)[fit.shared]
    gaps = policy - fixed
    low, high = gain_interval(gaps)
    # Steps keep an on-time promise at every deadline, and a fixed budget only on average.
    is_like_for_like = fit.constraints.on_time is None or _is_one_deadline(deadlines)
    return Gain(
        policy=float(policy.mean()),
        fixed=float(fixed.mean()),
        gain=float(gaps.mean()),
        low=low,
        high=high,
        steps_dropped=bool(is_like_for_like and gaps.mean() < -ROUNDING_ERROR),
        fixed_arm=fixed_arm,
    )


def _is_one_deadline(deadlines: Deadlines) -> bool:
    """Whether every request has the same deadline."""
    return isinstance(deadlines.default, Known) and not deadlines.by_scenario


def _best_fixed_budget(
    fit: Fit, folds: Indices, deadlines: Deadlines, draws: Draws
) -> tuple[Arm, Floats]:
    """The budget with the best pass^1, and each task's pass^1 at the best on the other folds."""
    rates = fit.sweep.score(fit.clock, deadlines, 1, draws)
    on_time = np.nanmean(rates.on_time[:, fit.columns], axis=0)
    # The fixed budget is held to the same limits as the policy.
    qualifies = fit.is_affordable(ALL_TASKS) & fit.constraints.is_often_on_time(on_time)
    if not qualifies.any():
        qualifies = fit.is_affordable(ALL_TASKS)
    pass_1 = rates.pass_1[:, fit.columns][:, qualifies]
    scores = np.zeros(len(pass_1))
    for fold in folds:
        held_out = fit.fold_of == fold
        chosen = first_best(pass_1[fit.shared & ~held_out].mean(axis=0))
        scores[held_out] = pass_1[held_out, chosen]
    column = np.array(fit.columns)[qualifies][first_best(pass_1[fit.shared].mean(axis=0))]
    return fit.sweep.arms[int(column)], scores


def _held_out_scores(fit: Fit, deadlines: Deadlines) -> Floats:
    """Each task's pass^1 under the policy that is fitted without its fold."""
    windows_s = np.full((*fit.sweep.shape, 2), np.inf)
    task_numbers = np.arange(fit.sweep.tasks.height)
    for fold in np.unique(fit.fold_of[fit.shared]):
        # Going backwards starts with all tasks, so that a scenario's own windows replace those.
        for group, tasks in reversed(fit.groups.items()):
            held_out = task_numbers[tasks][fit.fold_of[tasks] == fold]
            windows_s[np.ix_(held_out, fit.columns)] = fit.windows(group, fold)
    return _policy_scores(fit, windows_s, deadlines)


def _policy_scores(fit: Fit, windows_s: Floats, deadlines: Deadlines) -> Floats:
    """Each task's pass^1 when its deadline picks the arm, by the windows of that task.

    A right trial passes if the deadline falls in its arm's window and is at least its charge.
    """
    sweep = fit.sweep
    sigma = fit.clock.spread(sweep.usage)
    pass_1 = np.zeros(sweep.shape)
    for block in sweep.blocks():
        # Every attempt in a cell has that cell's window.
        windows = windows_s[block.cells]
        chosen_and_on_time = chance_on_time_between(
            # A charge that is not known is never on time.
            np.nan_to_num(fit.charge_s[block.trials], nan=np.inf),
            None if sigma is None else sigma[block.trials],
            sweep.deadline(block, fit.clock, deadlines),
            from_s=windows[:, [0]],
            until_s=windows[:, [1]],
        )
        passes = np.where(sweep.right[block.trials], chosen_and_on_time, 0.0)
        pass_1[block.cells] = passes.mean(axis=1)
    return np.asarray(pass_1.sum(axis=1))


@dataclass(frozen=True)
class LiveScore:
    """A policy that is in use, on trials that it was not fitted to.

    Attributes:
        pass_1: The share of requests that it gets right and on time.
        low, high: The 95% interval of that.
        refitted: The same for a policy that is fitted to these trials, scored on held-out tasks.
        gain: That minus the first.
        gain_low, gain_high: The 95% interval of the gain.
    """

    pass_1: float
    low: float
    high: float
    refitted: float
    gain: float
    gain_low: float
    gain_high: float


def score_live_policy(fit: Fit, policy: Policy, deadlines: Deadlines) -> LiveScore:
    """Score a policy's steps on a fit's trials, beside a policy that is fitted to those anew."""
    folds = np.unique(fit.fold_of[fit.shared])
    if len(folds) < 2:
        raise InputError("`policy` cannot be scored on a single task; measure more.")
    live = _policy_scores(fit, _windows_of(policy, fit), deadlines)[fit.shared]
    refitted = _held_out_scores(fit, deadlines)[fit.shared]
    bounds, gain_bounds = interval(live), gain_interval(refitted - live)
    means = float(live.mean()), float(refitted.mean())
    return LiveScore(means[0], *bounds, means[1], means[1] - means[0], *gain_bounds)


def _windows_of(policy: Policy, fit: Fit) -> Floats:
    """For each task and arm, from and until what time left a given policy chooses that arm.

    Like the governor, it scales a step's time by how much slower the server is than it was.
    """
    speed = fit.policy().speed
    slowdown = speed.latency_s / policy.speed.latency_s if speed and policy.speed else 1.0
    columns = {fit.sweep.arms[column].budget: column for column in fit.columns}
    windows_s = np.full((*fit.sweep.shape, 2), np.inf)
    for scenario, tasks in fit.sweep.scenarios.items():
        steps = policy.steps_of(scenario)
        edges_s = [0.0, *(step.from_s * slowdown for step in steps[1:]), np.inf]
        for step, window_s in zip(steps, pairwise(edges_s), strict=True):
            if step.budget not in columns:
                raise InputError(
                    f"`policy` uses the budget {step.budget}, which these trials lack; measure "
                    f"each of {listed(policy.budgets)}."
                )
            chosen = windows_s[tasks, columns[step.budget]]
            chosen[:, 0] = chosen[:, 0].clip(max=window_s[0])
            chosen[:, 1] = window_s[1]
    return windows_s


def departures_from_best(policy: Policy, plan: Plan) -> list[str]:
    """Where a policy does not give the plan's best budget, in phrases such as "0 for chat".

    A deadline that varies is expected to pick several budgets, of which the best should be one.
    """
    best = plan.served.best.arm.budget
    deadlines = plan.question.deadlines
    scenarios = [each.scenario for each in plan.scenarios if each.clock == plan.served.clock]
    phrases = []
    for scenario in scenarios or [None]:
        deadline = deadlines.of(scenario)
        steps = policy.steps_of(scenario)
        if isinstance(deadline, Known):
            steps = (policy.step(float(np.median(deadline.seconds)), scenario),)
        if all(step.budget != best for step in steps):
            budgets = " or ".join(str(step.budget) for step in steps)
            phrases.append(budgets if scenario is None else f"{budgets} for {quoted(scenario)}")
    return phrases


def model_by_deadline(sweep: Sweep, plan: Plan) -> list[Notice]:
    """A warning if the best model depends on the deadline, with what choosing by it would gain."""
    clock, best = plan.served.clock, plan.served.best
    deadlines = plan.question.deadlines
    if not plan.several_models or plan.played or not best.works:
        return []
    if isinstance(clock, Paused) or _is_one_deadline(deadlines):
        return []
    # Unless they set the deadline, scenarios are pooled, so that no gain is due to them.
    has_own = not deadlines or bool(deadlines.by_scenario or deadlines.logged)
    question = replace(plan.question, by_scenario=has_own)
    models = {arm.model for arm in sweep.arms} - sweep.trials.replaced
    try:
        every_model = Fit(sweep, clock, models, question)
    except InputError:
        return []  # the models share no task
    choices = _models_by_deadline(every_model, deadlines)
    shared = every_model.shared
    if len(choices) < 2 or len(np.unique(every_model.fold_of[shared])) < 2:
        return []
    free = _held_out_scores(every_model, deadlines)[shared]
    held = _held_out_scores(Fit(sweep, clock, [best.arm.model], question), deadlines)[shared]
    gain = float((free - held).mean())
    low, high = gain_interval(free - held)
    (_, first), (second_from_s, _), *_ = choices
    ranges = [f"{first} below {format_duration(second_from_s)}"]
    ranges += [f"{name} from {format_duration(from_s)}" for from_s, name in choices[1:]]
    return [
        Notice(
            "best_model_by_deadline",
            models=ranges,
            model=best.arm.model or "unnamed",
            pass_1=float(free.mean()),
            one_model=float(held.mean()),
            points=100 * gain,
            low_points=100 * low,
            high_points=100 * high,
            route_by="deadline" if gain > ROUNDING_ERROR else None,
        )
    ]


def _models_by_deadline(fit: Fit, deadlines: Deadlines) -> list[tuple[float, str]]:
    """The models that a fit chooses at these deadlines, each with the time left that it needs."""
    sweep = fit.sweep
    chosen = set()
    for block in sweep.blocks():
        deadline = sweep.deadline(block, fit.clock, deadlines)
        windows_s = fit.windows(block.scenario if block.scenario in fit.groups else None)
        for column, window_s in zip(fit.columns, windows_s, strict=True):
            past_start, past_end = (deadline.survival(edge_s).mean() for edge_s in window_s)
            if past_start - past_end >= _RARE_DEADLINES:
                chosen.add((float(window_s[0]), sweep.arms[column].model or "unnamed"))
    return [next(run) for _, run in groupby(sorted(chosen), key=lambda choice: choice[1])]
