"""The same question at other deadlines and serving speeds.

The report's sliders show such plans, and a plan that misses its required pass^k says which would
reach it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from thinkclock.core.deadlines import Deadlines, Known
from thinkclock.core.errors import InputError
from thinkclock.core.notices import Notice
from thinkclock.core.time import Clock, ModelledWall, Paused, RecordedWall, TokenClock
from thinkclock.planning.estimators import ROUNDING_ERROR
from thinkclock.planning.results import Comparison, Plan, Row, Solver

Clocks: TypeAlias = tuple[Clock, ...]

_DEADLINE_FACTORS = (0.2, 0.4, 0.6, 0.8, 1, 1.2, 1.5, 2, 3, 5)
"""The multiples of the deadlines that are tried."""
_FEW_FACTORS = (0.5, 1, 2)
"""The deadline multiples for a large plan; also the latency multiples, given several latencies."""
_ROUND_LATENCIES_S = (
    *(0.0001, 0.0002, 0.0005),
    *(0.001, 0.002, 0.005),
    *(0.01, 0.02, 0.05),
    *(0.1, 0.2, 0.5),
    *(1.0, 2.0, 5.0),
)
_LATENCY_REACH = 9
"""Round latencies are tried if they are less than this many times faster or slower than usual."""
_SHORT_LATENCY_REACH = 3
"""Replaces _LATENCY_REACH on a large plan."""
_FALLBACK_LATENCY_S = 0.02
_FALLBACK_DEADLINE_S = 1.0
_MOST_TASKS_FOR_A_FINE_GRID = 2000
_MOST_COMPARISONS_FOR_A_FINE_GRID = 48
"""Each grid point is a whole plan, so past either limit a fine grid would take minutes."""


@dataclass(frozen=True)
class Neighbourhood:
    """A grid of whole plans around the one that was asked for.

    Attributes:
        plans: A row for each serving speed, with a plan for each deadline. If the question has no
            deadline, the first plan of every row is the one that was asked for.
        start: The row and the column of that plan.
    """

    plans: list[list[Plan]]
    start: tuple[int, int]


def neighbourhood(plan: Plan, solve: Solver, first_token_s: float = 0.0) -> Neighbourhood | None:
    """Solve the grid around a plan. None for episodes, or trials with neither times nor tokens.

    Args:
        plan: The plan that was asked for.
        solve: Answers other questions on the same data.
        first_token_s: The trials' own wait for a first token. It is kept when a latency takes the
            place of their recorded times, since a quicker token does not shorten it.
    """
    if plan.played:
        return None
    question = plan.question
    is_large = (plan.overall[0].best.tasks or 0) > _MOST_TASKS_FOR_A_FINE_GRID
    is_large |= len(plan.comparisons) > _MOST_COMPARISONS_FOR_A_FINE_GRID
    factors = _FEW_FACTORS if is_large else _DEADLINE_FACTORS
    longest = max(plan.overall[0].rows, key=lambda row: row.mean_tokens or 0)

    is_paused = question.is_paused
    usual_clocks = (RecordedWall(),) if is_paused else question.clocks
    deadlines = question.deadlines
    if is_paused and not deadlines:
        deadlines = _made_up_deadline(longest)

    def plan_at(clocks: Clocks, factor: float) -> Plan:
        if clocks == question.clocks and factor == 1:
            return plan
        return solve(replace(question, clocks=clocks, deadlines=deadlines.scaled(factor)))

    recorded = _speed_shown_by(longest, first_token_s)
    plans: list[list[Plan]] = []
    start_row = 0
    for clocks in _speeds_around(usual_clocks, recorded, is_large=is_large):
        try:
            row = [plan_at(clocks, factor) for factor in factors]
        except InputError:
            # The trials, or the curve, lack the times or tokens that these clocks need.
            continue
        if clocks == usual_clocks:
            start_row = len(plans)
        plans.append([plan, *row] if is_paused else row)
    if not plans:
        return None
    return Neighbourhood(plans, (start_row, 0 if is_paused else factors.index(1)))


def _speeds_around(clocks: Clocks, recorded: ModelledWall, *, is_large: bool) -> list[Clocks]:
    """The clocks with their wall clock at several speeds, fastest first. The others stay."""
    walls = [clock for clock in clocks if isinstance(clock, ModelledWall | RecordedWall)]
    modelled = [wall for wall in walls if isinstance(wall, ModelledWall)]
    # A benchmark's loads are the speeds that matter, so none is made up beside them.
    if not walls or any(wall.load for wall in modelled):
        return [clocks]
    if len(walls) > 1:
        return [tuple(_slowed(clock, factor) for clock in clocks) for factor in _FEW_FACTORS]

    usual = modelled[0] if modelled else recorded
    latencies_s = {usual.latency_s} if modelled else set()
    reach = _SHORT_LATENCY_REACH if is_large else _LATENCY_REACH
    latencies_s |= {
        latency_s
        for latency_s in _ROUND_LATENCIES_S
        if 1 / reach < latency_s / usual.latency_s < reach
    }
    others = [replace(usual, latency_s=latency_s) for latency_s in sorted(latencies_s)]
    speeds = [tuple(other if each in walls else each for each in clocks) for other in others]
    return speeds if modelled else [clocks, *speeds]


def _slowed(clock: Clock, factor: float) -> Clock:
    """The clock with its time per token multiplied by `factor`, if it is a modelled wall."""
    if isinstance(clock, ModelledWall):
        return replace(clock, latency_s=clock.latency_s * factor)
    return clock


def _speed_shown_by(row: Row, first_token_s: float) -> ModelledWall:
    """The serving speed implied by a row's mean tokens and mean latency, or else a default."""
    writing_s = (row.mean_seconds or 0) - first_token_s
    if writing_s > 0 and row.mean_tokens:
        return ModelledWall(writing_s / row.mean_tokens, first_token_s)
    return ModelledWall(_FALLBACK_LATENCY_S, first_token_s)


def _made_up_deadline(longest: Row) -> Deadlines:
    """A round deadline for a question that has none: about the time of the `longest` row."""
    seconds = _FALLBACK_DEADLINE_S
    if longest.mean_seconds:
        seconds = longest.mean_seconds
    elif longest.mean_tokens:
        seconds = longest.mean_tokens * _FALLBACK_LATENCY_S
    one_digit_s = float(f"{seconds:.1g}")
    return Deadlines(Known(one_digit_s))


_LARGEST_FACTOR = 1e6
"""Deadlines this many times as long stand for all the time that a model could need."""
_FIRST_STRIDE = 8
"""The search multiplies the deadlines by this until they are enough, and then bisects."""
_FACTOR_PRECISION = 1.0002
"""The search ends when its bounds have this ratio, which is finer than the advice is printed."""
_ADVICE_DIGITS = 3


@dataclass(frozen=True)
class Requirement:
    """How the best budget under one clock stands against a required pass^k.

    Attributes:
        clock: The clock's label.
        required: The pass^k that is required.
        met: Whether the best budget reaches it.
        factor: How many times longer the deadlines must be, or how much faster the server: 1 if
            it is met, and None if nothing would reach it.
        advice: The result and any remedy, as notices for the user.
    """

    clock: str
    required: float
    met: bool
    factor: float | None
    advice: tuple[Notice, ...]


class RequirementCheck:
    """Checks a required pass^k on plans that differ only in their speeds and deadline multiples.

    Args:
        solve: Answers other questions on the same data.
        required: The pass^k that is required.
    """

    def __init__(self, solve: Solver, required: float) -> None:
        self._solve = solve
        self._required = required
        self._goal = required - ROUNDING_ERROR
        # The deadline that a clock needs is the same whichever was asked, so it is found once.
        self._needed: dict[Clock, tuple[float, float] | None] = {}

    def of(self, plan: Plan) -> list[Requirement]:
        """How a plan stands under each of its clocks, with a remedy where it falls short."""
        return [self._under_clock(plan, overall) for overall in plan.overall]

    def _under_clock(self, plan: Plan, overall: Comparison) -> Requirement:
        label = overall.clock.label
        best = overall.best
        required = self._required
        figures = {"metric": plan.metric, "pass_k": best.pass_k, "percent": required * 100}
        if best.qualifies and best.pass_k >= self._goal:
            standing = Notice("required_met", clock=label, **figures)
            return Requirement(label, required, met=True, factor=1, advice=(standing,))
        if best.qualifies:
            standing = Notice("required_not_met", clock=label, **figures)
        else:
            standing = Notice("limits_not_met", clock=label)
        factor, remedy = self._remedy(plan, overall.clock)
        return Requirement(label, required, met=False, factor=factor, advice=(standing, remedy))

    def _remedy(self, plan: Plan, clock: Clock) -> tuple[float | None, Notice]:
        """The factor on the deadlines that reaches the requirement, if any does, and the advice."""
        deadlines = plan.question.deadlines

        def compared_under(under: Clock, factor: float) -> Comparison:
            variant = plan.question.variant(under, deadlines.scaled(factor))
            return self._solve(variant).overall[0]

        def is_enough(factor: float) -> bool:
            best = compared_under(clock, factor).best
            return (best.pass_k if best.qualifies else 0.0) >= self._goal

        if plan.played:
            return None, Notice("replay_episodes")
        unhurried = compared_under(Paused(), 1)
        if not unhurried.best.qualifies:
            return None, Notice("cost_limit_binds")
        # `own_factor` is the multiple that these deadlines are of those that were first asked.
        multiple = deadlines.own_factor
        if clock not in self._needed and unhurried.best.pass_k >= self._goal:
            self._needed[clock] = _bisect(lambda each: is_enough(each / multiple), multiple)
        needed = self._needed.get(clock)
        if needed is None:
            return None, _unreachable(plan, unhurried)
        too_little, enough = (each / multiple for each in needed)
        # The true factor lies between the two, so rounding up the lower one may already reach it.
        factor = _with_round_deadline(too_little, deadlines)
        if factor < enough and not is_enough(factor):
            factor = _with_round_deadline(enough, deadlines)
        return factor, _how_to_reach(str(deadlines.scaled(factor)), clock, enough)


def _unreachable(plan: Plan, unhurried: Comparison) -> Notice:
    """That more time would not be enough, with the cost limit if that rules out a better budget."""
    notice = Notice("unreachable", pass_k=unhurried.best.pass_k)
    constraints = plan.question.constraints
    too_dear = [row for row in unhurried.rows if constraints.excess_cost(row.mean_cost)]
    dearer = max(too_dear, key=lambda row: row.pass_k, default=None)
    if dearer is None or dearer.pass_k <= unhurried.best.pass_k + ROUNDING_ERROR:
        return notice
    return notice.with_figures(
        max_cost=constraints.max_cost, dearer=plan.name(dearer.arm), dearer_pass_k=dearer.pass_k
    )


def _bisect(is_enough: Callable[[float], bool], too_little: float) -> tuple[float, float] | None:
    """Tight (too little, enough) bounds on the least factor that is enough; None if none is."""
    # Most factors are small, and a curve takes longest to search under the longest deadlines.
    enough = too_little * _FIRST_STRIDE
    while not is_enough(enough):
        if enough >= _LARGEST_FACTOR:
            return None
        too_little, enough = enough, enough * _FIRST_STRIDE
    while enough / too_little > _FACTOR_PRECISION:
        middle = math.sqrt(too_little * enough)
        if is_enough(middle):
            enough = middle
        else:
            too_little = middle
    return too_little, enough


def _with_round_deadline(factor: float, deadlines: Deadlines) -> float:
    """Raise a factor just enough that the median deadline, times it, prints without rounding."""
    median_s = 1.0
    if deadlines.default is not None:
        median_s = float(deadlines.default.quantile(np.array([0.5]))[0])
    return _round(median_s * factor, math.ceil) / median_s


def _how_to_reach(deadline: str, clock: Clock, factor: float) -> Notice:
    """The advice to allow this deadline, or else to serve `factor` times as fast.

    The figures are rounded in the safe direction, so that they are enough as printed.
    """
    if isinstance(clock, TokenClock):
        faster = TokenClock(_round(clock.tokens_per_s * factor, math.ceil))
        return Notice("reached_under_clock", deadline=deadline, clock=faster.name)
    figures: dict[str, object] = {"deadline": deadline, "factor": _round(factor, math.ceil)}
    if isinstance(clock, ModelledWall):
        figures["latency_s"] = _round(clock.latency_s / factor, math.floor)
        if clock.first_token_s:
            first_token_s = _round(clock.first_token_s / factor, math.floor)
            return Notice("reached_if_both_faster", first_token_s=first_token_s, **figures)
    return Notice("reached_if_faster", **figures)


def _round(value: float, direction: Callable[[float], int]) -> float:
    """Round to the significant digits of the advice, with `math.ceil` or `math.floor`."""
    if not value:
        return 0.0
    last_digit = 10.0 ** (math.floor(math.log10(value)) - (_ADVICE_DIGITS - 1))
    return direction(value / last_digit) * last_digit
