"""The report's sliders, and its map of the best budget at each of their positions."""

from dataclasses import dataclass, field

import numpy as np

from thinkclock.core.deadlines import Known
from thinkclock.core.time import Clock, ModelledWall, Paused, RecordedWall, format_duration
from thinkclock.planning.results import Arm, Comparison, Plan
from thinkclock.planning.what_if import Neighbourhood
from thinkclock.report.loads import in_order_of_load
from thinkclock.report.text import MISSING, percent

_NO_DEADLINE = "none: the clock is paused"
_NO_LATENCY = "not used while paused"
_NO_WALL = "not used by a token clock"
_MOST_IN_KEY = 6
_BLUEST_PERCENT = 55
"""The darkest shade of a map cell, light enough that its text stays readable."""


@dataclass
class MapCell:
    """The best budget under one clock and deadline.

    Attributes:
        budget: Its name.
        rate: Its pass^k, in percent.
        shade: How blue the cell is, in percent.
        positions: Those of the sliders, as "row,column", at which the page shows this answer.
    """

    budget: str
    rate: str
    shade: int
    positions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class BudgetMap:
    """A table of the best budget: a line for each clock, and a column for each deadline.

    Attributes:
        deadlines: The heading of each column.
        lines: The cells of each line, by the name of its clock.
        key: The shades of some budgets that are ever best, from the least thinking to the most.
    """

    deadlines: list[str]
    lines: dict[str, list[MapCell]]
    key: dict[str, int]


def deadline_name(plan: Plan, own_deadline_s: float | None) -> str:
    """A plan's deadlines, as the slider reads.

    Args:
        plan: The plan.
        own_deadline_s: The median of the deadlines that its tasks bring, if they bring any.
    """
    deadlines = plan.question.deadlines
    if plan.question.is_paused:
        return _NO_DEADLINE
    if deadlines or own_deadline_s is None:
        return str(deadlines)
    return f"{deadlines} (median {format_duration(own_deadline_s * deadlines.own_factor)})"


def latency_name(plan: Plan) -> str:
    """A plan's serving speeds, as the slider reads."""
    if plan.question.is_paused:
        return _NO_LATENCY
    if RecordedWall() in plan.question.clocks:
        return "as recorded"
    walls = plan.question.modelled_walls
    if not walls:
        return _NO_WALL
    name = f"{', '.join(format_duration(wall.latency_s) for wall in walls)} a token"
    waits_s = {wall.first_token_s for wall in walls}
    if len(waits_s) == 1 and any(waits_s):
        name += f", after {format_duration(walls[0].first_token_s)}"
    return name


def budget_map(around: Neighbourhood, own_deadline_s: float | None) -> BudgetMap:
    """The map of every plan in a neighbourhood that has a deadline."""
    timed = [
        (row, column, plan)
        for row, plans in enumerate(around.plans)
        for column, plan in enumerate(plans)
        if not plan.question.is_paused
    ]
    key = _shades([each for _, _, plan in timed for each in _timed_comparisons(plan)])
    cells: dict[Clock, dict[int, MapCell]] = {}
    for row, column, plan in timed:
        for comparison in _timed_comparisons(plan):
            line = cells.setdefault(comparison.clock, {})
            cell = line.setdefault(column, _cell(plan, comparison, key))
            cell.positions.append(f"{row},{column}")
    return BudgetMap(
        deadlines=[_short_deadline(plan, own_deadline_s) for row, _, plan in timed if row == 0],
        lines={
            _clock_name(clock): list(cells[clock].values())
            for clock in sorted(cells, key=_map_order)
        },
        key=_thinned(key),
    )


def _timed_comparisons(plan: Plan) -> list[Comparison]:
    """A plan's overall comparisons, without the paused clock's, in order of load."""
    return in_order_of_load([each for each in plan.overall if not isinstance(each.clock, Paused)])


def _map_order(clock: Clock) -> float:
    """Stated latencies go last, fastest first. The other clocks keep their order."""
    return clock.latency_s if isinstance(clock, ModelledWall) and not clock.load else 0


def _shades(comparisons: list[Comparison]) -> dict[str, int]:
    """A shade for each budget that is ever best, darker for more thinking."""
    winners = {each.best.arm for each in comparisons if each.best.works}
    budgets = dict.fromkeys(arm.budget_name for arm in sorted(winners, key=Arm.sort_key))
    return {
        budget: round(_BLUEST_PERCENT * rank / len(budgets))
        for rank, budget in enumerate(budgets, start=1)
    }


def _thinned(shades: dict[str, int]) -> dict[str, int]:
    """A few of the shades, evenly spread from the first to the last."""
    items = list(shades.items())
    places = np.linspace(0, len(items) - 1, min(len(items), _MOST_IN_KEY)).round()
    return dict(items[int(place)] for place in places)


def _cell(plan: Plan, comparison: Comparison, shades: dict[str, int]) -> MapCell:
    best = comparison.best
    if not best.works:
        return MapCell("none", MISSING, 0)
    return MapCell(plan.name(best.arm), percent(best.pass_k), shades[best.arm.budget_name])


def _short_deadline(plan: Plan, own_deadline_s: float | None) -> str:
    """A few words to head a column. Where scenarios differ, the shortest and the longest."""
    deadlines = plan.question.deadlines
    stated = deadlines.stated
    if not stated:
        return f"median {format_duration((own_deadline_s or 0) * deadlines.own_factor)}"
    medians_s = sorted(float(each.quantile(np.array([0.5]))[0]) for each in stated)
    ends = dict.fromkeys(map(format_duration, (medians_s[0], medians_s[-1])))
    name = " to ".join(ends)
    if all(isinstance(each, Known) for each in stated):
        return name
    return f"median {name}"


def _clock_name(clock: Clock) -> str:
    """A clock's row label in the budget map."""
    if isinstance(clock, RecordedWall):
        return "as recorded"
    if isinstance(clock, ModelledWall):
        return clock.load or f"{format_duration(clock.latency_s)} a token"
    return clock.name
