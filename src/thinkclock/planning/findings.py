"""What to know before trusting a plan: what it rests on, and what its limits did to its choice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import polars as pl

from thinkclock.core.budgets import Budget
from thinkclock.core.clocks import Speed
from thinkclock.core.deadlines import Known
from thinkclock.core.errors import counted, listed, quoted
from thinkclock.core.prices import format_dollars
from thinkclock.core.time import DeadlineFor, format_duration
from thinkclock.core.trials import Trials
from thinkclock.planning.estimators import ROUNDING_ERROR
from thinkclock.planning.results import Comparison, Constraints, Plan, Question, Row

BAD_LOSS = 0.10
"""A scenario is warned of when the overall choice costs it this much pass^k."""
FLAT = 0.005
"""Budgets whose pass^k is within this of the best's are level with it."""
LEVEL_LATENESS = 0.05
"""They are not, if the shares that are right but late differ by more than this."""

_NOTABLE_WAIT_SHARE = 0.1
"""A wait for the first token matters if it is over this share of a usual trial's time."""


def findings(plan: Plan) -> list[str]:
    """One warning for each finding. With several clocks, it names those that it holds under."""
    if plan.invalid_reason:
        return [plan.invalid_reason]
    clocks_by_finding = defaultdict(list)
    for overall in plan.overall:
        scenarios = [each for each in plan.scenarios if each.clock == overall.clock]
        found = [
            *_error_findings(plan, overall, scenarios),
            *constraint_findings(plan, overall, scenarios),
            *_curve_findings(plan, overall),
            *_scenario_findings(plan, overall, scenarios),
        ]
        for finding in found:
            clocks_by_finding[finding].append(overall.clock.label)
    if len(plan.overall) == 1:
        return list(clocks_by_finding)
    return [f"{listed(clocks)}: {finding}" for finding, clocks in clocks_by_finding.items()]


def _error_findings(plan: Plan, overall: Comparison, scenarios: list[Comparison]) -> Iterator[str]:
    """Say if failed calls could change the choice for all tasks or, failing that, a scenario's."""
    effect = overall.error_effect
    errors = f"{effect.errors:,} of {counted(effect.trials, 'trial')} ended in an error"
    remedy = "Run the failed calls again, with --retry-errors if thinkclock made them."
    if effect.could_win:
        rivals = listed(plan.name(arm) for arm in effect.could_win)
        yield (
            f"Errors could change the choice: {errors}. An error counts as a failure; without "
            f"them, {plan.name(overall.best.arm)} could lose to {rivals}. {remedy}"
        )
        return
    in_doubt = [quoted(each.scenario) for each in scenarios if each.error_effect.could_win]
    if in_doubt:
        yield (
            f"The best budget for scenario {listed(in_doubt)} is in doubt, though not that for "
            f"all tasks: {errors}, which counts as a failure. {remedy}"
        )


def _curve_findings(plan: Plan, overall: Comparison) -> Iterator[str]:
    """Say if the curve of pass^k against budget has no peak: it is flat, or peaks at an edge."""
    if plan.nothing_passed(overall.rows):
        return  # the causes of the failures say more than its shape
    if not overall.anything_on_time:
        yield "Nothing is on time at any budget; allow more time, serve faster or think less."
        return
    if not any(row.pass_k for row in overall.rows):
        yield f"The curve is flat: {plan.metric} is 0 at every budget."
        return
    if all(row.pass_k <= FLAT for row in overall.rows):
        yield f"{plan.metric} is at most {FLAT:.1%} at every budget."
        return
    best = overall.best
    of_model = [row for row in overall.rows if row.model == best.arm.model]
    if not all(row.qualifies for row in of_model):
        return  # the choice is then set by a limit, and not by the shape of the curve
    curve = [row for row in of_model if row.arm.ending == best.arm.ending]
    if len(curve) < 2:
        return
    name = plan.name(best.arm)
    peak = overall.best_row
    larger = curve[curve.index(peak) + 1 :]

    # A tie that comes from failed calls says nothing about the shape of the curve.
    ties = set(best.ties) - set(overall.error_effect.added_ties)
    if all(row.arm in ties for row in of_model):
        yield _all_tied(plan, of_model)
    elif larger and all(_is_level(peak, row) for row in larger):
        yield f"The curve is flat from {name} up: more thinking changes nothing."

    if peak is curve[-1] and _can_grow(peak.budget):
        yield f"{name} is at the edge, the largest budget tried; a larger one may be better."
    if peak is curve[0] and _can_shrink(peak.budget):
        yield f"{name} is at the edge, the smallest budget tried; a smaller one may be better."


def _all_tied(plan: Plan, rows: list[Row]) -> str:
    """That no budget of the best model can be told from another, and whether they are level."""
    budgets = f"any budget of {rows[0].model}" if plan.several_models else "any budget"
    peak = max(rows, key=lambda row: row.pass_k)
    if all(_is_level(peak, row) for row in rows):
        return f"The curve is flat: the data cannot tell {budgets} from the best."
    lowest = min(row.pass_k for row in rows)
    spread = f"{plan.metric} runs from {lowest:.1%} to {peak.pass_k:.1%}"
    if peak.pass_k - lowest <= FLAT:
        spread = "some are right more often, and late more often"
    return f"The data cannot tell {budgets} from the best, though {spread}; measure more tasks."


def _is_level(peak: Row, row: Row) -> bool:
    """Whether a budget does as the peak does. One that is right more often, but late, does not."""
    return peak.pass_k - row.pass_k <= FLAT and abs(peak.late - row.late) <= LEVEL_LATENESS


def _can_grow(budget: Budget | None) -> bool:
    """Whether a larger budget could be tried."""
    return budget is None or not (budget.is_unlimited or budget.label == "max")


def _can_shrink(budget: Budget | None) -> bool:
    """Whether a smaller budget could be tried."""
    return budget is None or not budget.is_off


def _scenario_findings(
    plan: Plan, overall: Comparison, scenarios: list[Comparison]
) -> Iterator[str]:
    """Name each scenario that does much better with a budget other than the overall choice."""
    chosen = overall.best.arm
    for scenario in scenarios:
        row = scenario.row(chosen)
        if row is None or not row.qualifies or not overall.best.qualifies:
            continue
        own_best = scenario.best
        if own_best.arm == chosen:
            continue
        if chosen not in own_best.ties:
            verdict = "is bad"
        elif own_best.pass_k - row.pass_k >= BAD_LOSS:
            verdict = "may be bad"
        else:
            continue
        yield (
            f"{plan.name(chosen)} {verdict} for scenario {quoted(scenario.scenario)}: "
            f"{row.pass_k:.1%}, against {own_best.pass_k:.1%} at {plan.name(own_best.arm)}."
        )


def limits_phrase(constraints: Constraints) -> str:
    """The limits as a phrase, such as "95% on time and $0.01 a request"."""
    limits = []
    if constraints.on_time is not None:
        limits.append(f"{constraints.on_time * 100:g}% on time")
    if constraints.max_cost is not None:
        limits.append(f"{format_dollars(constraints.max_cost)} a request")
    return " and ".join(limits)


def why_nothing_qualifies(plan: Plan, comparison: Comparison) -> str:
    """Which limit binds, and which budget comes nearest, for a comparison in which none fits."""
    constraints = plan.question.constraints
    rows = comparison.rows
    sentences = []
    if all(constraints.missing_on_time(row.on_time) for row in rows):
        most = max(row.on_time for row in rows)
        sentences.append(f"The on-time limit binds: the most that any reaches is {most:.1%}.")
    if all(constraints.excess_cost(row.mean_cost) for row in rows):
        costs = [row.mean_cost for row in rows if row.mean_cost is not None]
        least = format_dollars(min(costs)) if costs else "an unknown amount"
        sentences.append(f"The cost limit binds: the cheapest costs {least} a request.")
    if not sentences:
        sentences.append("The limits bind together: each can be met, but not both at once.")
    nearest = comparison.best_row
    sentences.append(
        f"The nearest is {plan.name(nearest.arm)}, which {_misses(constraints, nearest)}."
    )
    return " ".join(sentences)


def price_of_limits(plan: Plan, comparison: Comparison) -> str:
    """What would be best without the limits. Empty if they cost nothing."""
    unlimited_best = max(comparison.rows, key=lambda row: row.pass_k)
    is_better = unlimited_best.pass_k > comparison.best_row.pass_k + ROUNDING_ERROR
    if unlimited_best.qualifies or not is_better:
        return ""
    return (
        f"Without the limits, {plan.name(unlimited_best.arm)} would reach "
        f"{unlimited_best.pass_k:.1%}, but it {_misses(plan.question.constraints, unlimited_best)}."
    )


def constraint_findings(
    plan: Plan, overall: Comparison, scenarios: Sequence[Comparison]
) -> Iterator[str]:
    """Warn of a limit that the choice may not keep: on new tasks, or in some scenario."""
    constraints = plan.question.constraints
    if not overall.best.qualifies:
        return
    chosen = overall.best_row
    name = plan.name(chosen.arm)
    low = chosen.on_time_low
    if low is not None and constraints.missing_on_time(low):
        yield (
            f"{name} meets the on-time limit only within sampling error: {chosen.on_time:.1%} "
            f"are on time, and the 95% interval goes down to {low:.1%}. More tasks would tell."
        )
    high = chosen.mean_cost_high
    if chosen.mean_cost is not None and constraints.excess_cost(high):
        spread = "one task gives no interval"
        if high is not None:
            spread = f"the 95% interval goes up to {format_dollars(high)}"
        yield (
            f"{name} meets the cost limit only within sampling error: it costs "
            f"{format_dollars(chosen.mean_cost)}, and {spread}. More tasks would tell."
        )
    for scenario in scenarios:
        row = scenario.row(chosen.arm)
        if row is not None and not row.qualifies:
            yield (
                f"{name} meets the limits over all tasks, but in scenario "
                f"{quoted(scenario.scenario)} it {_misses(constraints, row)}."
            )


def _misses(constraints: Constraints, row: Row) -> str:
    """How a row misses the limits, such as "is on time for 63.3% of replies"."""
    misses = []
    if constraints.missing_on_time(row.on_time):
        misses.append(f"is on time for {row.on_time:.1%} of replies")
    if constraints.excess_cost(row.mean_cost):
        if row.mean_cost is None:
            misses.append("has no known cost")
        else:
            misses.append(f"costs {format_dollars(row.mean_cost)} a request")
    return " and ".join(misses)


def with_assumptions(plan: Plan, speeds: Sequence[Speed]) -> Plan:
    """A copy of a plan that says what was modelled, and what the benchmarked `speeds` omit."""
    caveats = dict.fromkeys(speed.caveat for speed in speeds if speed.caveat)
    warnings = [
        f"At {speed.load}, {speed.failed:.0%} of the benchmark's requests failed or gave no "
        "output. Its times, and so its rates here, cover only the rest."
        for speed in speeds
        if speed.failed
    ]
    notes = [*_wall_notes(plan.question), *_deadline_notes(plan.question), *caveats]
    return plan.with_remarks(notes=notes, warnings=warnings)


def omitted_wait(question: Question, trials: Trials) -> list[str]:
    """A warning if a stated latency leaves out a wait that was much of the trials' own time."""
    walls = question.modelled_walls
    if not walls or any(wall.first_token_s for wall in walls):
        return []
    wait_s = trials.first_token_s
    median_s = trials.frame.select(pl.col("seconds").median()).item()
    if median_s is None or wait_s <= _NOTABLE_WAIT_SHARE * median_s:
        return []
    return [
        f"These trials waited a median of {format_duration(wait_s)} for their first token, and "
        f"the modelled times leave that out. To count it, add --first-token {wait_s:g}s."
    ]


def _wall_notes(question: Question) -> Iterator[str]:
    """Say how the wall clock is modelled, if it is."""
    walls = question.modelled_walls
    if not walls:
        return
    first_token = "time to first token"
    if len({wall.first_token_s for wall in walls}) == 1:
        first_token = format_duration(walls[0].first_token_s)
    tokens = "thinking tokens" if question.deadline_for is DeadlineFor.FIRST_ANSWER else "tokens"
    yield f"Wall time is modelled, not measured: {first_token} + {tokens} x latency."
    if any(wall.jitter or wall.first_token_jitter for wall in walls):
        unit = "task" if question.draws.shared_jitter else "attempt"
        yield f"Speed has lognormal jitter around its median, drawn once for each {unit}."


def _deadline_notes(question: Question) -> Iterator[str]:
    """Say where deadlines came from, and how often a random one is drawn, if that matters."""
    yield from question.deadlines.notes
    any_random = not all(isinstance(each, Known) for each in question.deadlines.stated)
    if any_random and question.k > 1:
        unit = "attempt" if question.draws.redraw_deadlines else "task"
        yield f"The deadline is drawn once for each {unit}."
