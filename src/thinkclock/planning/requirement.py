"""Whether a plan reaches a required pass^k, and what would."""

import math
from dataclasses import dataclass

import numpy as np

from thinkclock.core.clocks import Clock, ModelledWall, Paused, TokenClock
from thinkclock.core.units import format_duration
from thinkclock.planning.results import Comparison, Plan, Solver

_MOST_FACTOR = 1e6


@dataclass(frozen=True)
class Requirement:
    """`factor` is how many times longer the deadlines must be, or how much faster the server."""

    clock: str
    required: float
    met: bool
    factor: float | None
    advice: str


def requirements(plan: Plan, solve: Solver, required: float) -> list[Requirement]:
    return [_requirement(plan, each, solve, required) for each in plan.overall]


def _requirement(plan: Plan, overall: Comparison, solve: Solver, required: float) -> Requirement:
    clock, deadlines = overall.clock, plan.question.deadlines

    def best(factor: float, clock: Clock = clock) -> float:
        return solve(plan.question.variant(clock, deadlines.scaled(factor))).overall[0].best.pass_k

    def outcome(factor: float | None, advice: str) -> Requirement:
        met = factor == 1
        return Requirement(
            clock.label,
            required,
            met,
            factor,
            f"{'Met' if met else 'Not met'}: under {clock.label}, the best pass^{plan.question.k} "
            f"is {overall.best.pass_k:.1%}, and {required * 100:g}% is required.{advice}",
        )

    goal = required - 1e-12
    if overall.best.pass_k >= goal:
        return outcome(1, "")
    if plan.played:
        return outcome(None, " Episodes cannot be rescored; play them at another speed to see.")
    if isinstance(clock, Paused) or best(_MOST_FACTOR) < goal:
        ceiling = f"with all the time it needs, it is {best(1, Paused()):.1%}"
        return outcome(None, f" No deadline or serving speed would reach it: {ceiling}.")
    low, high = 1.0, _MOST_FACTOR
    while high / low > 1.0002:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if best(middle) >= goal else (middle, high)
    # Rounded the safe way, so that the figures as printed do reach it.
    usual_s = float(deadlines.default.quantile(np.array([0.5]))[0]) if deadlines.default else 1.0
    shorter = _round(usual_s * low, up=True) / usual_s
    factor = shorter if best(shorter) >= goal else _round(usual_s * high, up=True) / usual_s
    speed = _faster(clock, high)
    return outcome(factor, f" It is reached within {deadlines.scaled(factor)}, or {speed}.")


def _faster(clock: Clock, factor: float) -> str:
    if isinstance(clock, TokenClock):
        return f"under {TokenClock(_round(clock.tokens_per_s * factor, up=True)).name}"
    advice = f"by serving {_round(factor, up=True):g} times as fast"
    if isinstance(clock, ModelledWall):
        token, first = (
            format_duration(_round(seconds / factor, up=False))
            for seconds in (clock.latency_s, clock.first_token_s)
        )
        advice += f" ({token} a token{f', {first} to the first' * bool(clock.first_token_s)})"
    return advice


def _round(value: float, *, up: bool) -> float:
    """To three significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value or 1)) - 2)
    return (math.ceil if up else math.floor)(value / unit) * unit
