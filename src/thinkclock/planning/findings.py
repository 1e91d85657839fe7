"""What a reader should know before trusting a recommendation."""

from collections import defaultdict
from collections.abc import Iterator

from thinkclock.core.budgets import NO_THINKING, UNLIMITED
from thinkclock.core.errors import listed, quoted
from thinkclock.planning.results import Comparison, Plan

BAD_LOSS = 0.10
FLAT = 0.005


def findings(plan: Plan) -> list[str]:
    """One sentence a finding, with the clocks that it holds under if there are several."""
    if plan.void:
        return [plan.void]
    clocks_of = defaultdict(list)
    for overall in plan.overall:
        for finding in (*_shape(plan, overall), *_scenarios(plan, overall)):
            clocks_of[finding].append(overall.clock.label)
    if len(plan.overall) == 1:
        return list(clocks_of)
    return [f"{listed(clocks)}: {finding}" for finding, clocks in clocks_of.items()]


def _shape(plan: Plan, overall: Comparison) -> Iterator[str]:
    best = overall.best
    if not any(row.on_time for row in overall.rows):
        yield "Nothing is on time at any budget; allow more time, serve faster or think less."
        return
    if not any(row.pass_k for row in overall.rows):
        yield f"The curve is flat: pass^{plan.question.k} is 0 at every budget."
        return
    rows = [row for row in overall.rows if row.model == best.arm.model]
    if len(rows) < 2:
        return
    at = [row.arm for row in rows].index(best.arm)
    name = plan.name(best.arm)
    if all(row.arm in best.ties for row in rows):
        yield "The curve is flat: the data cannot tell any budget from the best."
    elif at < len(rows) - 1 and all(rows[at].pass_k - row.pass_k <= FLAT for row in rows[at:]):
        yield f"The curve is flat from {name} up: more thinking changes nothing."
    if at == len(rows) - 1 and best.arm.budget not in (UNLIMITED, "max"):
        yield f"{name} is at the edge, the largest budget tried; a larger one may be better."
    if at == 0 and best.arm.budget not in NO_THINKING:
        yield f"{name} is at the edge, the smallest budget tried; a smaller one may be better."


def _scenarios(plan: Plan, overall: Comparison) -> Iterator[str]:
    chosen = overall.best.arm
    for scenario in plan.scenarios:
        if scenario.clock != overall.clock or not (row := scenario.row(chosen)):
            continue
        own, tied = scenario.best, chosen in scenario.best.ties
        if not tied or own.pass_k - row.pass_k >= BAD_LOSS:
            yield (
                f"{plan.name(chosen)} {'may be' if tied else 'is'} bad for scenario "
                f"{quoted(scenario.scenario)}: {row.pass_k:.1%}, against {own.pass_k:.1%} "
                f"at {plan.name(own.arm)}."
            )
