"""Whether a plan reaches a required pass^k, and what would."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from thinkclock.core.clocks import Clock, ModelledWall, Paused, TokenClock
from thinkclock.core.deadlines import Deadlines
from thinkclock.core.notices import Notice
from thinkclock.planning.estimators import ROUNDING_ERROR
from thinkclock.planning.results import Comparison, Plan, Solver

_LARGEST_FACTOR = 1e6
"""Deadlines this many times as long stand for all the time that a model could need."""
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
        advice: The same, as notes for a reader.
    """

    clock: str
    required: float
    met: bool
    factor: float | None
    advice: tuple[Notice, ...]


def requirements(plan: Plan, solve: Solver, required: float) -> list[Requirement]:
    """Check the required pass^k under each of a plan's clocks."""
    return [_requirement(plan, overall, solve, required) for overall in plan.overall]


def _requirement(plan: Plan, overall: Comparison, solve: Solver, required: float) -> Requirement:
    """Check the required pass^k under one clock, and look for a remedy if it is not met."""
    label = overall.clock.label
    best = overall.best
    goal = required - ROUNDING_ERROR
    figures = {"metric": plan.metric, "pass_k": best.pass_k, "percent": required * 100}
    if best.qualifies and best.pass_k >= goal:
        standing = Notice("required_met", clock=label, **figures)
        return Requirement(label, required, met=True, factor=1, advice=(standing,))
    if best.qualifies:
        standing = Notice("required_not_met", clock=label, **figures)
    else:
        standing = Notice("limits_not_met", clock=label)
    factor, remedy = _remedy(plan, overall.clock, solve, goal)
    return Requirement(label, required, met=False, factor=factor, advice=(standing, remedy))


def _remedy(plan: Plan, clock: Clock, solve: Solver, goal: float) -> tuple[float | None, Notice]:
    """The factor on the deadlines that reaches a pass^k of `goal`, if any does, and the advice."""
    deadlines = plan.question.deadlines

    def best_pass_k(under: Clock, factor: float) -> float:
        variant = plan.question.variant(under, deadlines.scaled(factor))
        best = solve(variant).overall[0].best
        return best.pass_k if best.qualifies else 0.0

    def is_enough(factor: float) -> bool:
        return best_pass_k(clock, factor) >= goal

    if plan.played:
        return None, Notice("replay_episodes")
    if not solve(plan.question.variant(Paused(), deadlines)).overall[0].best.qualifies:
        return None, Notice("cost_limit_binds")
    if isinstance(clock, Paused) or not is_enough(_LARGEST_FACTOR):
        return None, Notice("unreachable", pass_k=best_pass_k(Paused(), 1))
    too_little, enough = _bisect(is_enough)
    # The true factor lies between the two, so rounding up the lower one may already reach it.
    factor = _with_round_deadline(too_little, deadlines)
    if not is_enough(factor):
        factor = _with_round_deadline(enough, deadlines)
    return factor, _how_to_reach(str(deadlines.scaled(factor)), clock, enough)


def _bisect(is_enough: Callable[[float], bool]) -> tuple[float, float]:
    """Two factors close together, of which only the larger is enough. 1 is known not to be."""
    too_little = 1.0
    enough = _LARGEST_FACTOR
    while enough / too_little > _FACTOR_PRECISION:
        # The bounds span orders of magnitude, so take their geometric mean.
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
