"""The tables of the reference study, as text that any view can lay out."""

from collections.abc import Mapping

from thinkclock.planning.results import Comparison, Plan
from thinkclock.planning.study import HOLDS, Averaging, Claim, RelativeLoss, Study, Variation
from thinkclock.report.text import Grid

_OVERSHOOT_BUDGETS = range(128, 768 + 1)
"""The budgets on either side of the peak that the study prints."""


def study_grids(study: Study) -> list[Grid]:
    """The study's own tables, and then what goes beyond it."""
    wall, _, paused = study.clocks.overall
    ratio = paused.best.pass_k / wall.best.pass_k
    clocks_title = f"Clocks: paused scores {ratio:.1f} times the wall clock's best"
    return [
        _bests("Latency", "clock", _by_clock(study.latency)),
        _bests(clocks_title, "clock", _by_clock(study.clocks)),
        _overshoot(wall),
        _bests("Deadlines, at 20 ms", "range", study.deadlines),
        _averaging(study.averaging),
        _relative_loss(study.relative_loss),
        _variations(study.variations),
    ]


def _points(rate: float) -> str:
    """A rate in percent, to the two decimals that the study prints."""
    return f"{rate * 100:.2f}"


def _by_clock(plan: Plan) -> dict[str, Comparison]:
    """A plan's comparisons, by the label of their clock."""
    return {comparison.clock.label: comparison for comparison in plan.overall}


def _bests(title: str, what_varies: str, comparisons: Mapping[str, Comparison]) -> Grid:
    """A line for each named comparison, with its best budget and that budget's scores."""
    body = []
    for name, comparison in comparisons.items():
        best = comparison.best_row
        body.append([name, best.arm.budget_name, _points(best.pass_1), _points(best.pass_k)])
    return Grid(title, [what_varies, "best budget", "pass^1", "pass^3"], body)


def _overshoot(wall: Comparison) -> Grid:
    """How pass^3 rises and falls around the best budget."""
    rows = [row for row in wall.rows if row.arm.cap in _OVERSHOOT_BUDGETS]
    header = ["budget", *(row.arm.budget_name for row in rows)]
    scores = ["pass^3", *(_points(row.pass_k) for row in rows)]
    return Grid("Overshoot, at 20 ms", header, [scores])


def _averaging(averaging: Averaging) -> Grid:
    """pass^3 averaged in the right order and in the wrong one."""
    figures = {
        "mean of cubes": f"{averaging.mean_of_cubes:.4f}",
        "cube of the mean": f"{averaging.cube_of_mean:.4f}",
        "too low by": f"{averaging.too_low_by:.1%}",
    }
    return _one_line("Order of averaging", figures)


def _relative_loss(loss: RelativeLoss) -> Grid:
    """A fall in pass^1, in points, as a share, and over a chain."""
    figures = {
        "from": f"{loss.before:.0%}",
        "to": f"{loss.after:.0%}",
        "points": f"{loss.points * 100:.0f}",
        "of what there was": f"{loss.relative:.1%}",
        f"left after {loss.steps} steps": f"{loss.chain_left:.1%}",
    }
    return _one_line("Relative loss", figures)


def _one_line(title: str, figures: Mapping[str, str]) -> Grid:
    """A table of a single line of figures, each under its name."""
    return Grid(title, list(figures), [list(figures.values())], labels=0)


def claims_grid(claims: list[Claim]) -> Grid:
    """Each claim beside its verdict."""
    body = [[each.claim, f"{each.verdict}. {each.evidence}"] for each in claims]
    return Grid("What holds", ["the study says", "recomputed"], body, labels=2)


def claims_headline(claims: list[Claim]) -> str:
    """How many of the claims hold."""
    holding = sum(each.verdict == HOLDS for each in claims)
    return f"Recomputed, {holding} of the reference study's {len(claims)} claims hold."


def _variations(variations: list[Variation]) -> Grid:
    """The best budgets under curves and deadlines that the study did not try."""
    title = "Beyond the study: best budgets at 20 ms, and the pass^3 that the paused best loses"
    body = [
        [
            each.case,
            str(each.wall_budget),
            _points(each.wall_pass_k),
            str(each.paused_budget),
            _points(each.paused_pass_k),
            _points(each.reversal),
        ]
        for each in variations
    ]
    return Grid(title, ["case", "wall", "pass^3", "paused", "pass^3", "reversal"], body)
