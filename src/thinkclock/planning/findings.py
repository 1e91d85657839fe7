"""What to know before trusting a plan: what it rests on, and what its limits did to its choice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from thinkclock.core.budgets import Budget
from thinkclock.core.deadlines import Known
from thinkclock.core.notices import Note, Notice
from thinkclock.core.time import DeadlineFor, Speed
from thinkclock.core.trials import Trials
from thinkclock.planning.results import Comparison, Plan, Question, Row

BAD_LOSS = 0.10
"""A scenario is warned of when the overall choice costs it this much pass^k."""
FLAT = 0.005
"""Budgets whose pass^k is within this of the best's count as level with it."""
LEVEL_LATENESS = 0.05
"""Two budgets are not level if their rates of right but late replies differ by more than this."""

_NOTABLE_WAIT_SHARE = 0.1
"""The time to first token matters if its median is over this share of the median latency."""


def findings(plan: Plan) -> list[Notice]:
    """One warning for each finding. With several clocks, it names those that it holds under."""
    if plan.invalid_reason:
        return [plan.invalid_reason]
    clocks_by_finding = defaultdict(list)
    for overall in plan.overall:
        scenarios = [each for each in plan.scenarios if each.clock == overall.clock]
        found = [
            *_error_findings(plan, overall, scenarios),
            *_constraint_findings(plan, overall, scenarios),
            *_curve_findings(plan, overall),
            *_scenario_findings(plan, overall, scenarios),
        ]
        if overall.all_failed:
            found = [Notice("every_call_failed", error=overall.error_effect.message)]
        for finding in found:
            clocks_by_finding[finding].append(overall.clock.label)
    if len(plan.overall) == 1:
        return list(clocks_by_finding)
    return [finding.with_figures(clocks=clocks) for finding, clocks in clocks_by_finding.items()]


def _error_findings(
    plan: Plan, overall: Comparison, scenarios: list[Comparison]
) -> Iterator[Notice]:
    """Say if failed calls could change the choice for all tasks or, failing that, a scenario's."""
    effect = overall.error_effect
    counts = {"errors": effect.errors, "trials": effect.trials}
    in_doubt = [each.scenario for each in scenarios if each.error_effect.could_win]
    if effect.could_win:
        best = plan.name(overall.best.arm)
        rivals = [plan.name(arm) for arm in effect.could_win]
        yield Notice("errors_could_change_choice", best=best, rivals=rivals, **counts)
    elif in_doubt:
        yield Notice("errors_could_change_scenario", scenarios=in_doubt, **counts)


def _curve_findings(plan: Plan, overall: Comparison) -> Iterator[Notice]:
    """Say if the curve of pass^k against budget has no peak: it is flat, or peaks at an edge."""
    if plan.nothing_passed(overall.rows):
        return  # the causes of the failures say more than its shape
    if not overall.anything_on_time:
        yield Notice("nothing_on_time")
        return
    if not any(row.pass_k for row in overall.rows):
        yield Notice("always_zero", metric=plan.metric)
        return
    if all(row.pass_k <= FLAT for row in overall.rows):
        yield Notice("always_near_zero", metric=plan.metric, most=FLAT)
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
        yield Notice("flat_from_best", best=name)

    if peak is curve[-1] and _can_grow(peak.budget):
        yield Notice("best_is_largest", best=name)
    if peak is curve[0] and _can_shrink(peak.budget):
        yield Notice("best_is_smallest", best=name)


def _all_tied(plan: Plan, rows: list[Row]) -> Notice:
    """The warning for when all budgets tie: the curve is flat, or more tasks are needed."""
    model = rows[0].model if plan.several_models else None
    peak = max(rows, key=lambda row: row.pass_k)
    if all(_is_level(peak, row) for row in rows):
        return Notice("flat", model=model)
    lowest = min(row.pass_k for row in rows)
    if peak.pass_k - lowest <= FLAT:
        return Notice("all_tied_by_lateness", model=model)
    return Notice("all_tied", model=model, metric=plan.metric, lowest=lowest, highest=peak.pass_k)


def _is_level(peak: Row, row: Row) -> bool:
    """Whether a budget matches the peak both in pass^k and in its rate of right but late."""
    return peak.pass_k - row.pass_k <= FLAT and abs(peak.late - row.late) <= LEVEL_LATENESS


def _can_grow(budget: Budget | None) -> bool:
    """Whether a larger budget could be tried."""
    return budget is None or not (budget.is_unlimited or budget.label == "max")


def _can_shrink(budget: Budget | None) -> bool:
    """Whether a smaller budget could be tried."""
    return budget is None or not budget.is_off


def _scenario_findings(
    plan: Plan, overall: Comparison, scenarios: list[Comparison]
) -> Iterator[Notice]:
    """Name each scenario that does much better with a budget other than the overall choice."""
    chosen = overall.best.arm
    for scenario in scenarios:
        row = scenario.row(chosen)
        if row is None or not row.qualifies or not overall.best.qualifies:
            continue
        own_best = scenario.best
        if own_best.arm == chosen:
            continue
        figures = {
            "best": plan.name(chosen),
            "scenario": scenario.scenario,
            "pass_k": row.pass_k,
            "own_best": plan.name(own_best.arm),
            "own_pass_k": own_best.pass_k,
        }
        if chosen not in own_best.ties:
            yield Notice("bad_for_scenario", **figures)
        elif own_best.pass_k - row.pass_k >= BAD_LOSS:
            yield Notice("maybe_bad_for_scenario", **figures)


def _constraint_findings(
    plan: Plan, overall: Comparison, scenarios: Sequence[Comparison]
) -> Iterator[Notice]:
    """Warn of a limit that the choice may not keep: on new tasks, or in some scenario."""
    constraints = plan.question.constraints
    if not overall.best.qualifies:
        return
    chosen = overall.best_row
    name = plan.name(chosen.arm)
    low = chosen.on_time_low
    if low is not None and constraints.missing_on_time(low):
        yield Notice("on_time_limit_uncertain", best=name, on_time=chosen.on_time, low=low)
    high = chosen.mean_cost_high
    if chosen.mean_cost is not None and constraints.excess_cost(high):
        yield Notice("cost_limit_uncertain", best=name, cost=chosen.mean_cost, high=high)
    for each in scenarios:
        row = each.row(chosen.arm)
        if row is None:
            continue
        where = {"best": name, "scenario": each.scenario}
        if constraints.missing_on_time(row.on_time):
            yield Notice("scenario_misses_on_time", on_time=row.on_time, **where)
        if constraints.max_cost is not None and row.mean_cost is None:
            yield Notice("scenario_cost_unknown", **where)
        elif constraints.excess_cost(row.mean_cost):
            yield Notice("scenario_over_cost", cost=row.mean_cost, **where)


def with_assumptions(plan: Plan, speeds: Sequence[Speed]) -> Plan:
    """A copy of a plan that says what was modelled, and what the benchmarked `speeds` omit."""
    caveats = dict.fromkeys(
        note for speed in speeds for note in (speed.caveat, *speed.notes) if note
    )
    warnings = [
        Notice("benchmark_failures", load=speed.load, failed=speed.failed)
        for speed in speeds
        if speed.failed
    ]
    notes = [*_wall_notes(plan.question), *_deadline_notes(plan.question), *caveats]
    lengths = {round(speed.throughput.reply_tokens) for speed in speeds if speed.throughput}
    if lengths and plan.question.modelled_walls:
        longest = max(lengths) if len(lengths) > 1 else None
        notes.append(Notice("benchmark_replies", tokens=min(lengths), longest=longest))
    return plan.with_remarks(notes=notes, warnings=warnings)


def omitted_wait(question: Question, trials: Trials) -> list[Notice]:
    """A warning if a stated latency leaves out a time to first token that is significant."""
    walls = question.modelled_walls
    if not walls or any(wall.first_token_s for wall in walls):
        return []
    if trials.median_s is None or trials.first_token_s <= _NOTABLE_WAIT_SHARE * trials.median_s:
        return []
    return [Notice("first_token_omitted", wait_s=trials.first_token_s)]


def _wall_notes(question: Question) -> Iterator[Notice]:
    """Say how the wall clock is modelled, if it is."""
    walls = question.modelled_walls
    if not walls:
        return
    tokens = "thinking tokens" if question.deadline_for is DeadlineFor.FIRST_ANSWER else "tokens"
    if len({wall.first_token_s for wall in walls}) == 1:
        yield Notice("wall_modelled", first_token_s=walls[0].first_token_s, tokens=tokens)
    else:
        yield Notice("walls_modelled", tokens=tokens)
    if any(wall.jitter or wall.first_token_jitter for wall in walls):
        unit = "task" if question.draws.shared_jitter else "attempt"
        yield Notice("jitter", drawn_per=unit)


def _deadline_notes(question: Question) -> Iterator[Note]:
    """Say where deadlines came from, and how often a random one is drawn, if that matters."""
    yield from question.deadlines.notes
    any_random = not all(isinstance(each, Known) for each in question.deadlines.stated)
    if any_random and question.k > 1:
        unit = "attempt" if question.draws.redraw_deadlines else "task"
        yield Notice("random_deadline", drawn_per=unit)
