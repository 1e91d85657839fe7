"""Whether a plan reaches a required pass^k, and what would."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from thinkclock.core.clocks import Clock, ModelledWall, Paused, TokenClock
from thinkclock.core.deadlines import Deadlines
from thinkclock.core.time import format_duration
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
        advice: The same, in sentences.
    """

    clock: str
    required: float
    met: bool
    factor: float | None
    advice: str


def requirements(plan: Plan, solve: Solver, required: float) -> list[Requirement]:
    """Check the required pass^k under each of a plan's clocks."""
    return [_requirement(plan, overall, solve, required) for overall in plan.overall]


def _requirement(plan: Plan, overall: Comparison, solve: Solver, required: float) -> Requirement:
    """Check the required pass^k under one clock, and look for a remedy if it is not met."""
    label = overall.clock.label
    standing = (
        f"under {label}, the best {plan.metric} is {overall.best.pass_k:.1%}, and "
        f"{required * 100:g}% is required."
    )
    if not overall.best.qualifies:
        standing = f"under {label}, no budget meets the limits."
    goal = required - ROUNDING_ERROR
    if overall.best.qualifies and overall.best.pass_k >= goal:
        return Requirement(label, required, met=True, factor=1, advice=f"Met: {standing}")
    factor, remedy = _remedy(plan, overall.clock, solve, goal)
    advice = f"Not met: {standing} {remedy}"
    return Requirement(label, required, met=False, factor=factor, advice=advice)


def _remedy(plan: Plan, clock: Clock, solve: Solver, goal: float) -> tuple[float | None, str]:
    """The factor on the deadlines that reaches a pass^k of `goal`, if any does, and the advice."""
    deadlines = plan.question.deadlines

    def best_pass_k(under: Clock, factor: float) -> float:
        variant = plan.question.variant(under, deadlines.scaled(factor))
        best = solve(variant).overall[0].best
        return best.pass_k if best.qualifies else 0.0

    def is_enough(factor: float) -> bool:
        return best_pass_k(clock, factor) >= goal

    if plan.played:
        return None, "Episodes cannot be rescored; play them at another speed to see."
    if not solve(plan.question.variant(Paused(), deadlines)).overall[0].best.qualifies:
        return None, "No deadline or serving speed would help, since the cost limit binds."
    if isinstance(clock, Paused) or not is_enough(_LARGEST_FACTOR):
        return None, (
            "No deadline or serving speed would reach it: with all the time it needs, it is "
            f"{best_pass_k(Paused(), 1):.1%}."
        )
    too_little, enough = _bisect(is_enough)
    # The true factor lies between the two, so rounding up the lower one may already reach it.
    factor = _with_round_deadline(too_little, deadlines)
    if not is_enough(factor):
        factor = _with_round_deadline(enough, deadlines)
    return factor, f"It is reached within {deadlines.scaled(factor)}, or {_faster(clock, enough)}."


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


def _faster(clock: Clock, factor: float) -> str:
    """The advice to serve `factor` times as fast, rounded so that it is enough as printed."""
    if isinstance(clock, TokenClock):
        faster_clock = TokenClock(_round(clock.tokens_per_s * factor, math.ceil))
        return f"under {faster_clock.name}"
    advice = f"by serving {_round(factor, math.ceil):g} times as fast"
    if not isinstance(clock, ModelledWall):
        return advice
    latency = format_duration(_round(clock.latency_s / factor, math.floor))
    if not clock.first_token_s:
        return f"{advice} ({latency} a token)"
    first_token = format_duration(_round(clock.first_token_s / factor, math.floor))
    return f"{advice} ({latency} a token, {first_token} to the first)"


def _round(value: float, direction: Callable[[float], int]) -> float:
    """Round to the significant digits of the advice, with `math.ceil` or `math.floor`."""
    if not value:
        return 0.0
    last_digit = 10.0 ** (math.floor(math.log10(value)) - (_ADVICE_DIGITS - 1))
    return direction(value / last_digit) * last_digit
